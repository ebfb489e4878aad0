"""Voxel sizes follow each scan's spacing and labels, and models refuse scans of another scale."""

import json
from contextlib import closing
from time import monotonic, sleep

import laspy
import numpy as np
import pytest

from mpg.errors import ScanError
from mpg.project import Origin, Project, Stroke
from mpg.scans import ReadOptions
from mpg.workflows.apply.scale_check import check_scan_fits_model
from mpg.workflows.assistant import Assistant
from mpg.workflows.learning.preparation import prepare_scans
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.settings import find_last_model, get_voxel_size, set_voxel_size
from mpg.workflows.train import train_project
from mpg.workflows.train.pretrained import start_from_model

PREVIEW = TrainingOptions(effort="preview")


def write_scan(path, xyz, grey=None):
    cloud = laspy.create(point_format=7, file_version="1.4")
    cloud.header.scales = np.full(3, 1e-4)
    cloud.x, cloud.y, cloud.z = xyz.T
    if grey is not None:
        cloud.red = cloud.green = cloud.blue = (grey.clip(0, 255) * 257).astype(np.uint16)
    cloud.write(path)
    return path


def write_corner(path, scale=1.0, point_count=3000):
    """Write a floor (class 1) and a wall (class 2), 4 m wide at a `scale` of 1."""
    u, v = np.random.default_rng(0).random((2, point_count)) * [[4], [3]]
    is_wall = np.arange(point_count) % 2
    xyz = np.column_stack([u, v * (1 - is_wall), v * is_wall])
    return write_scan(path, xyz * scale), 1 + is_wall


def write_striped_wall(path, stripe_width, contrast=80, depth=0.0):
    """Write a dense wall (class 1), a fifth of which is stripes (class 2)."""
    rng = np.random.default_rng(0)
    u, v = rng.random((2, 40_000)) * [[4], [0.15]]
    is_stripe = u % (5.3 * stripe_width) < stripe_width
    xyz = np.column_stack([u, depth * is_stripe + rng.normal(0, 0.001, len(u)), v])
    grey = 90 + contrast * is_stripe + rng.normal(0, 8, len(u))
    return write_scan(path, xyz, grey), 1 + is_stripe


def add_clicked_scan(project, path, class_ids, clicks_per_class=20):
    if not len(project.scheme):
        project.edit("Classes", scheme=project.scheme.adding("one").adding("two"))
    scan_id = project.add_scan(path).id
    points = {i: np.flatnonzero(class_ids == i)[:clicks_per_class] for i in (1, 2)}
    project.edit("Clicks", [Stroke(scan_id, points[i], i, Origin.CLICK) for i in points])
    return scan_id


def get_sizes(project, **options):
    scans = prepare_scans(project.snapshot(), **options)
    return {entry.path.stem: scans[entry.id].lattice.voxel_size for entry in scans.entries.values()}


@pytest.fixture
def project(tmp_path):
    with Project.create(tmp_path / "project") as project:
        yield project


def test_sizes_and_predictions_are_independent_of_scan_order(tmp_path):
    scales = {"near": 1, "similar": 1.3, "far": 10}
    scans = {name: write_corner(tmp_path / f"{name}.las", scale) for name, scale in scales.items()}
    results = []
    for order in (["near", "similar", "far"], ["far", "similar", "near"]):
        with Project.create(tmp_path / order[0]) as project:
            scan_ids = {}
            for name in order:
                scan_ids[name] = add_clicked_scan(project, *scans[name])
                train_project(project, PREVIEW)
            confidence = [project.labelling(scan_ids[name]).confidence for name in scales]
            results.append((get_sizes(project), np.concatenate(confidence).tolist()))
    assert results[0] == results[1]
    assert results[0][0] == {"near": 0.12, "similar": 0.12, "far": 1.1}


@pytest.mark.parametrize(
    ("wall", "expected_size"),
    [((0.012,), 0.005), ((0.012, 0, 0.01), 0.01), ((0.3,), 0.04), ((0.012, 0), 0.04)],
    ids=["thin in colour", "thin in shape", "wide", "thin but invisible"],
)
def test_refinement_halves_voxels_only_for_thin_classes(project, tmp_path, wall, expected_size):
    add_clicked_scan(project, *write_striped_wall(tmp_path / "wall.las", *wall))
    project.add_scan(write_corner(tmp_path / "sparse.las")[0])
    assert get_sizes(project, refine=True) == {"wall": expected_size, "sparse": 0.11}


def test_live_preview_and_saved_model_resolve_thin_class(project, tmp_path):
    path, class_ids = write_striped_wall(tmp_path / "wall.las", 0.012)
    add_clicked_scan(project, path, class_ids)
    with closing(Assistant(project, auto_train=False)) as assistant:
        deadline = monotonic() + 120
        while not assistant.is_idle:
            assert monotonic() < deadline
            assistant.poll()
            sleep(0.01)
    assert np.mean(project.labelling(1).class_id == class_ids) > 0.93
    train_project(project, PREVIEW)
    with Project.create(tmp_path / "next") as next_project:
        start_from_model(next_project, find_last_model(project))
        next_project.add_scan(path)
        assert get_sizes(next_project) == {"wall": 0.005}


def test_explicit_size_applies_to_all_scans_even_if_equal_to_measured(project, tmp_path):
    add_clicked_scan(project, *write_corner(tmp_path / "near.las"))
    train_project(project, PREVIEW)
    set_voxel_size(project, size := get_voxel_size(project))
    project.add_scan(write_corner(tmp_path / "far.las", 10)[0])
    assert get_sizes(project) == {"near": size, "far": size}


def test_format_1_size_applies_to_scans_with_results(project, tmp_path):
    add_clicked_scan(project, *write_corner(tmp_path / "old.las"))
    set_voxel_size(project, 0.5)
    train_project(project, PREVIEW)
    project.set_setting("voxel_basis", {"size": 0.5, "units": {"1": None}, "last_scan": 1})
    project.add_scan(write_corner(tmp_path / "new.las", 0.99)[0])
    for _ in range(2):
        train_project(project, PREVIEW)
        assert get_sizes(project) == {"old": 0.5, "new": 0.11}


@pytest.mark.parametrize(
    ("scale", "point_count", "unit", "fits", "fits_format_1"),
    [
        (1.5, 3000, None, True, True),
        (1, 60_000, None, True, True),
        (100, 3000, 0.01, True, True),
        (100, 3000, None, False, False),
        (1 / 0.3048, 3000, None, False, True),
        (1, 3000, 0.001, False, False),
        (1, 80, None, False, False),
    ],
)
def test_scale_check_rejects_other_unit_or_spacing(
    project, tmp_path, scale, point_count, unit, fits, fits_format_1
):
    add_clicked_scan(project, *write_corner(tmp_path / "trained.las"))
    train_project(project, PREVIEW)
    path, _ = write_corner(tmp_path / "other.las", scale, point_count)
    card_path = find_last_model(project) / "model.json"
    for name, expected_fit in (("current", fits), ("format 1", fits_format_1)):
        with Project.create(tmp_path / name) as other:
            start_from_model(other, card_path.parent)
            other.add_scan(path, ReadOptions(metres_per_unit=unit))
            if expected_fit:
                check_scan_fits_model(other.snapshot(), 1)
            else:
                with pytest.raises(ScanError, match=r"other\.las does not fit.*spacing.*--unit"):
                    check_scan_fits_model(other.snapshot(), 1)
        card = json.loads(card_path.read_text())
        card_path.write_text(json.dumps({key: card[key] for key in card.keys() - {"scans"}}))
