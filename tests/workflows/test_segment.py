"""The `segment` workflow, its trained model, and the import and export of clicks."""

import csv
import shutil
from functools import reduce

import laspy
import numpy as np
import pytest

from mpg.demo import Street
from mpg.errors import ExportError, LabelError, ScanError, TableError, TrainingError
from mpg.progress import ignore_event
from mpg.project import Project, Scheme
from mpg.workflows.apply import apply_model
from mpg.workflows.click_io import export_clicks, import_classes, import_clicks
from mpg.workflows.events import Failed, Notice, TrainingStep
from mpg.workflows.model_store import ModelCard
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.segment import segment
from mpg.workflows.train.pretrained import label_with_starting_model, start_from_model

PREVIEW, SHORT_TRAINING = TrainingOptions(effort="preview"), TrainingOptions(steps=60)


def read_codes(path):
    return np.array(laspy.read(path).classification)


def write_clicks(directory, rows):
    lines = ["scan,x,y,z,class", *(",".join(map(str, row)) for row in rows)]
    (directory / "clicks.csv").write_text("\n".join(lines))
    return directory / "clicks.csv"


@pytest.fixture(scope="module")
def trained_run(demo, tmp_path_factory):
    directory, events = tmp_path_factory.mktemp("trained"), []
    segment(
        [demo.scan],
        demo.clicks,
        directory / "out",
        classes=demo.classes,
        options=SHORT_TRAINING,
        suggest=7,
        project=directory / "project",
        listener=events.append,
    )
    return directory, [event for event in events if isinstance(event, TrainingStep)]


def test_both_stages_run_and_filters_keep_a_partial_fraction(trained_run):
    _, steps = trained_run
    last_of_stage = {step.stage: step for step in steps}
    assert list(last_of_stage) == [1, 2] and steps[-1].step == steps[-1].steps == 60
    assert last_of_stage[1].plf_kept is None
    for kept_fraction in (
        last_of_stage[1].ppf_kept,
        last_of_stage[2].ppf_kept,
        last_of_stage[2].plf_kept,
    ):
        assert 0.02 < kept_fraction < 0.99


def test_filters_keep_more_accurate_labels_than_they_reject(trained_run, small_street):
    with Project(trained_run[0] / "project", read_only=True) as project:
        evidence = project.paths.load_evidence(project.scans[1])
        truth = np.array(
            [project.scheme.find(int(code)).id for code in small_street.get_true_codes()]
        )

    def look_up(name):
        return evidence.look_up(slice(None), name)

    plf_kept = look_up("plf_agreement") & (look_up("plf_entropy") < 0.73)
    for name, is_kept in (("ppf", look_up("ppf_confidence") >= 0.9), ("plf", plf_kept)):
        is_correct = look_up(f"{name}_class") == truth
        assert is_correct[is_kept].mean() > is_correct[~is_kept].mean() + 0.1


def test_export_matches_project_labelling_and_clicks(trained_run, small_street):
    written = read_codes(trained_run[0] / "out" / "street.laz")
    with Project(trained_run[0] / "project", read_only=True) as project:
        expected = [project.scheme[i].code for i in project.labelling(1).class_id.tolist()]
    assert written.tolist() == expected
    assert all(written[click.point] == click.code for click in small_street.clicks())
    assert np.mean(written == small_street.get_true_codes()) > 0.8


def test_suggestions_are_unclicked_scan_points(trained_run, demo, small_street):
    with (trained_run[0] / "out" / "suggestions.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    positions = {tuple(round(float(row[axis]), 3) for axis in "xyz") for row in rows}
    assert len(positions) == 7 and {row["scan"] for row in rows} == {"street.laz"}
    assert positions <= set(map(tuple, laspy.read(demo.scan).xyz.round(3).tolist()))
    assert not positions & {click.xyz for click in small_street.clicks()}
    assert all(row["first_guess"] != row["second_guess"] for row in rows)


def test_applied_model_reproduces_training_scan_and_labels_unseen_scan(trained_run, demo, tmp_path):
    other = Street(points=20_000, seed=1)
    scans = [demo.scan, other.write(tmp_path / "other.las")]
    training_output, unseen_output = apply_model(
        trained_run[0] / "out" / "model", scans, tmp_path / "out"
    )
    assert (
        np.mean(read_codes(training_output) == read_codes(trained_run[0] / "out" / "street.laz"))
        > 0.97
    )
    assert np.mean(read_codes(unseen_output) == other.get_true_codes()) > 0.5


def test_network_output_is_independent_of_class_ids(trained_run, demo, tmp_path):
    model = trained_run[0] / "out" / "model"
    names, predicted_names = [label_class.name for label_class in ModelCard.load(model).scheme], []
    for index, order in enumerate((names, names[2:] + names[:2])):
        with Project.create(tmp_path / str(index)) as project:
            project.edit("Classes", scheme=reduce(Scheme.adding, order, project.scheme))
            start_from_model(project, model)
            project.add_scan(demo.scan)
            label_with_starting_model(project, SHORT_TRAINING, ignore_event)
            evidence = project.paths.load_evidence(project.scans[1])
            ids = [
                evidence.look_up(slice(None), field)
                for field in ("class_id", "ppf_class", "plf_class")
            ]
            predicted_names.append(np.array(["", *order])[np.array(ids)])
    assert (np.mean(predicted_names[0] == predicted_names[1], axis=1) > 0.97).all()


@pytest.mark.parametrize("name", ["model.json", "preview.safetensors", "network.safetensors"])
def test_apply_model_rejects_damaged_model(trained_run, demo, tmp_path, name):
    model = shutil.copytree(trained_run[0] / "out" / "model", tmp_path / "model")
    (model / name).write_bytes((model / name).read_bytes()[:100])
    with pytest.raises(TrainingError, match="damaged"):
        apply_model(model, [demo.scan], tmp_path / "out")


def test_paper_effort_trains_both_stages(demo, tmp_path):
    events, options = [], TrainingOptions(effort="paper", steps=2)
    (output_path,) = segment(
        [demo.scan], demo.clicks, tmp_path, options=options, voxel_size=0.5, listener=events.append
    )
    assert [event.stage for event in events if isinstance(event, TrainingStep)] == [1, 2]
    assert (tmp_path / "model" / "network.safetensors").stat().st_size > 2 * 4 * 37_000_000
    assert read_codes(output_path).min() >= 1


def test_source_classification_does_not_affect_predictions(demo, small_street, tmp_path):
    labelled = small_street.write(tmp_path / "street.laz", truth=True)
    results = [
        segment([scan], demo.clicks, tmp_path / str(index), options=PREVIEW)[0]
        for index, scan in enumerate((demo.scan, labelled))
    ]
    assert np.array_equal(*map(read_codes, results))


def test_scan_without_colour_is_labelled_from_coloured_scan(demo, small_street, tmp_path):
    laspy.convert(laspy.read(demo.scan), point_format_id=6).write(tmp_path / "grey.las")
    scans = [demo.scan, tmp_path / "grey.las"]
    _, grey = segment(scans, demo.clicks, tmp_path / "out", classes=demo.classes, options=PREVIEW)
    assert np.mean(read_codes(grey) == small_street.get_true_codes()) > 0.8


def test_segment_reports_damaged_scan_and_exports_others(demo, tmp_path):
    (tmp_path / "cut.laz").write_bytes(demo.scan.read_bytes()[:5000])
    clicks, events = tmp_path / "clicks.csv", []
    clicks.write_bytes(demo.clicks.read_bytes() + b"cut.laz,1,2,3,wall\n")
    scans = [tmp_path / "cut.laz", demo.scan]
    files = segment(scans, clicks, tmp_path / "out", options=PREVIEW, listener=events.append)
    assert [path.name for path in files] == ["street.laz"]
    assert ["cut.laz" in event.message for event in events if isinstance(event, Failed)] == [True]


def test_invalid_input_raises_and_writes_nothing(demo, small_street, tmp_path):
    first_click, *_, other = small_street.clicks()
    valid_row = ["street.laz", *first_click.xyz, 2]
    for rows, error, expected_message in (
        ([valid_row], LabelError, "Only class 2 has clicks"),
        ([valid_row, ["street.laz", 0, 0, 0, 3]], TableError, "line 3: no point of street.laz"),
        ([valid_row, ["other.laz", *other.xyz, 3]], TableError, "line 3: other.laz is not among"),
        ([valid_row, ["street.laz", *other.xyz, 300]], TableError, "line 3"),
    ):
        with pytest.raises(error, match=expected_message):
            segment([demo.scan], write_clicks(tmp_path, rows), tmp_path / "out", options=PREVIEW)
    with pytest.raises(LabelError, match="at most 1,500 suggestions"):
        segment([demo.scan], demo.clicks, tmp_path / "out", suggest=10**6)
    with pytest.raises(ScanError, match=r"gone\.laz"):
        segment([tmp_path / "gone.laz"], demo.clicks, tmp_path / "out", options=PREVIEW)
    assert not (tmp_path / "out").exists()


def test_segment_never_overwrites_unrelated_model_directory(demo, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "house.obj").write_text("mine")
    with pytest.raises(ExportError, match="is not a model"):
        segment([demo.scan], demo.clicks, tmp_path, options=PREVIEW, overwrite=True)


def test_segment_never_overwrites_its_clicks_file(demo, tmp_path):
    clicks_path = shutil.copy(demo.clicks, tmp_path / "suggestions.csv")
    with pytest.raises(ExportError, match="would replace"):
        segment([demo.scan], clicks_path, tmp_path, options=PREVIEW, suggest=5, overwrite=True)
    assert clicks_path.read_bytes() == demo.clicks.read_bytes()


def test_conflicting_legend_is_rejected_before_training(demo, tmp_path):
    (tmp_path / "legend.csv").write_text("code,name\n1,mine\n")
    with pytest.raises(ExportError, match=r"legend\.csv already exists"):
        segment([demo.scan], demo.clicks, tmp_path, options=PREVIEW)
    assert not (tmp_path / "model").exists()


def test_numeric_classes_keep_codes_and_later_click_overrides(demo, small_street, tmp_path):
    named, numbered, repeated = small_street.clicks()[::40]
    rows = [
        ["STREET", *click.xyz, label]
        for click, label in ((named, "x"), (numbered, 1), (repeated, 7), (repeated, 0))
    ]
    events, clicks = [], write_clicks(tmp_path, rows)
    (output_path,) = segment(
        [demo.scan], clicks, tmp_path / "out", options=PREVIEW, listener=events.append
    )
    assert read_codes(output_path)[[numbered.point, repeated.point]].tolist() == [1, 0]
    assert read_codes(output_path)[named.point] not in (0, 1, 7)
    assert any(isinstance(event, Notice) and "Lines 4 and 5" in event.text for event in events)


def test_import_classes_updates_existing_codes(clicked, tmp_path):
    wall, (*_, other) = clicked.scheme.find("wall"), clicked.scheme
    (tmp_path / "classes.csv").write_text(f"code,name\n{other.code},wall\n")
    import_classes(clicked, tmp_path / "classes.csv")
    assert clicked.scheme[wall.id].code == other.code != wall.code


def test_clicks_round_trip_for_scans_with_equal_names(small_street, tmp_path):
    with Project.create(tmp_path / "project") as project:
        project.edit("Classes", scheme=project.scheme.adding("=fenêtre").adding("64"))
        for index in (1, 2):
            path = tmp_path / f"day{index}" / "fac\u0327ade.las"  # as macOS spells it
            scan = Street(points=5000, seed=index).write(path)
            project.click(project.add_scan(scan).id, 100 * index, index)
        assert export_clicks(project.snapshot(), tmp_path / "clicks.csv") == 2
        assert import_clicks(project, tmp_path / "clicks.csv") == 0
        project.erase_labels(1, [100])
        project.erase_labels(2, [200])
        assert import_clicks(project, tmp_path / "clicks.csv") == 2
        found = [
            (*project.get_labels(i).point_indices, *project.get_labels(i).class_id) for i in (1, 2)
        ]
        assert found == [(100, 1), (200, 2)]
