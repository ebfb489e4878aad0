"""The delivery report: its data, images and checks of exported files."""

import base64
import hashlib
import io
import json
from dataclasses import replace
from html.parser import HTMLParser

import laspy
import numpy as np
import pytest
from PIL import Image

from mpg.errors import ExportError
from mpg.project import Origin, Project, Scheme, Stroke
from mpg.workflows.export import ExportOptions, export_project
from mpg.workflows.report import report_project
from mpg.workflows.report.images import render_scan_images

MARKUP_NAMES = ("<script>alert(1)</script>", "=1+1", '"><img src=x onerror=alert(1)>{{ 7 * 7 }}')


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text_fragments = set(), [], []
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(" ".join(self.text_fragments).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text_fragments.append(data)


@pytest.fixture
def create_report(previewed, tmp_path):
    """Return a function that writes the project's report, and returns its page and JSON data."""

    def write_and_parse(**options):
        paths = report_project(previewed, tmp_path / "qa.html", overwrite=True, **options)
        return ParsedPage(paths[0]), json.loads(paths[1].read_text())

    return write_and_parse


def test_report_without_audits_has_counts_but_no_accuracy(previewed, create_report, demo, tmp_path):
    unclicked_points = np.setdiff1d(np.arange(1000), previewed.get_labels(1).point_indices)
    previewed.edit("Brush", [Stroke(1, unclicked_points[:500], 2, Origin.STROKE)])
    page, data = create_report()
    assert data["accuracy"] is None and "No accuracy is claimed" in page.text
    assert data["open_points"] == [], "a stroke leaves the prediction current"
    assert "only an estimate" in page.text and "Precision" not in page.text
    labelling, (scan,) = previewed.labelling(1), data["scans"]
    assert scan["class_points"] == np.bincount(labelling.class_id)[1:].tolist()
    assert scan["origins"]["painted"] == 500 and sum(scan["origins"].values()) == scan["points"]
    assert data["work"]["clicks"] == scan["origins"]["clicked"] == np.sum(labelling.origin == 1)
    assert sum(data["confidence"]["histogram"]) == scan["origins"]["predicted"]
    assert scan["sha256"] == hashlib.sha256(demo.scan.read_bytes()).hexdigest()
    assert scan["sha256"] in page.text and scan["crs"] in page.text
    assert data["settings"]["model"] == {"effort": "preview", "seed": 0, "is_current": False}
    assert str(tmp_path.parent) not in json.dumps(data) + page.text


def test_report_embeds_images_and_escapes_class_names(previewed, create_report, audit_truly):
    scheme = original_scheme = previewed.scheme
    for class_id, name in enumerate(MARKUP_NAMES, 1):
        scheme = scheme.changing(class_id, name=name)
    previewed.edit("Rename", scheme=scheme)
    audit_truly(previewed)
    page, data = create_report()
    assert all(name in page.text for name in MARKUP_NAMES) and "script" not in page.tags
    assert f"{data['accuracy']['accuracy']['value']:.1%} of the points are correct" in page.text
    assert np.sum(data["accuracy"]["confusion_answers"]) == 200
    assert len(page.sources) == 2 * len(data["walls"]) + 2
    png = base64.b64decode(page.sources[-2].removeprefix("data:image/png;base64,"))
    pixels = np.array(Image.open(io.BytesIO(png)).convert("RGBA")).reshape(-1, 4)
    drawn = pixels[pixels[:, 3] > 0, :3]
    hues = drawn / np.linalg.norm(drawn, axis=1, keepdims=True)
    for name in ("window", "column"):
        rgb = original_scheme.find(name).rgb
        assert np.mean(hues @ rgb / np.linalg.norm(rgb) > 0.9995) > 0.01


@pytest.mark.parametrize("file_format", [None, "ply"])
def test_report_verifies_exported_files(previewed, create_report, tmp_path, file_format):
    previewed.edit("Preset", scheme=replace(previewed.scheme, needs_las_offset=True))
    options = ExportOptions(file_format, native_codes=True, min_confidence=0.6)
    (path,) = export_project(previewed, tmp_path / "out", options)
    export_check = create_report(export_directory=tmp_path / "out")[1]["scans"][0]["copy"]
    assert export_check["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert export_check["left_unclassified"] == np.sum(previewed.labelling(1).confidence < 0.6) > 0
    assert export_check["other_class"] == 0 and "intensity" in export_check["same_fields"]
    assert file_format or not export_check["other_fields"]


@pytest.mark.parametrize("native_codes", [False, True])
def test_report_reads_code_numbering_from_legend(previewed, create_report, tmp_path, native_codes):
    previewed.edit("Preset", scheme=replace(previewed.scheme, needs_las_offset=True))
    export_project(previewed, tmp_path / "out", ExportOptions(native_codes=native_codes))
    previewed.edit("Add", scheme=previewed.scheme.adding("pipe", code=200))
    _, data = create_report(export_directory=tmp_path / "out")
    assert data["scans"][0]["copy"]["other_class"] == 0


def test_report_detects_stale_or_modified_export(previewed, create_report, tmp_path):
    (path,) = export_project(previewed, tmp_path / "out")
    cloud = laspy.read(path)
    cloud.intensity[-1] += 1
    cloud.write(path)
    point_indices = np.flatnonzero(previewed.labelling(1).class_id != 1)[:7]
    previewed.edit("Brush", [Stroke(1, point_indices, 1, Origin.STROKE)])
    page, data = create_report(export_directory=tmp_path / "out")
    assert data["scans"][0]["copy"]["other_fields"] == ["intensity"]
    assert "differs from the project at 7 points" in page.text


def test_report_overwrites_only_reports_and_only_on_request(previewed, create_report, tmp_path):
    create_report()
    with pytest.raises(ExportError, match="--overwrite"):
        report_project(previewed, tmp_path / "qa.html")
    (tmp_path / "classes.json").write_text("{}")
    with pytest.raises(ExportError, match="is not a report"):
        report_project(previewed, tmp_path / "classes.html", overwrite=True)
    with pytest.raises(ExportError, match=r"ends in \.html"):
        report_project(previewed, tmp_path / "classes.json", overwrite=True)
    with pytest.raises(ExportError, match="holds no copy"):
        create_report(export_directory=tmp_path / "nowhere")
    assert (tmp_path / "classes.json").read_text() == "{}"


def render_images(directory, xyz, class_ids):
    np.savetxt(directory / "scan.xyz", xyz)
    with Project.create(directory / "project") as project:
        entry = project.add_scan(directory / "scan.xyz")
        scheme = Scheme().adding("floor", colour="#FF0000").adding("rest", colour="#0000FF")
        strokes = [
            Stroke(1, np.flatnonzero(class_ids == class_id), class_id, Origin.STROKE)
            for class_id in (1, 2)
        ]
        project.edit("Paint", strokes, scheme)
        return render_scan_images(project.snapshot(), entry)


def test_room_is_rendered_axis_aligned_without_ceiling(tmp_path):
    rng = np.random.default_rng(0)
    cube = rng.random((20_000, 3))
    cube[np.arange(len(cube)), rng.integers(3, size=len(cube))] = rng.integers(2, size=len(cube))
    rotation = np.array([[0.8, 0.6, 0], [-0.6, 0.8, 0], [0, 0, 1]])
    section, plan = render_images(tmp_path, cube * (6, 4, 3) @ rotation, np.where(cube[:, 2], 2, 1))
    assert round(section.width_metres, 1) in (4, 6)
    assert plan.width_metres**2 / plan.aspect_ratio == pytest.approx(6 * 4, rel=0.03)
    red, _, blue, _ = np.array(Image.open(io.BytesIO(plan.png)).convert("RGBA")).T
    assert np.mean(red > blue) > 0.7


@pytest.mark.parametrize("xyz", [[[1, 2, 3]], [[1, 2, 3]] * 9, [[0, 0, 0], [0, 0, 3], [0, 9, 0]]])
def test_degenerate_scan_is_rendered(tmp_path, xyz):
    assert render_images(tmp_path, xyz, np.ones(len(xyz)))
