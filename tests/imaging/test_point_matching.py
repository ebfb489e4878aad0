"""Tests of the matching of points to voxels, on a wall that is painted in two colours."""

import laspy
import numpy as np
import pytest

from mpg.imaging.point_colours import ColouredPoints
from mpg.imaging.point_matching import find_matched_index, save_matched_index
from mpg.project import Origin, Project, Stroke
from mpg.workflows.learning.preparation import prepare_scans
from mpg.workflows.settings import VOXEL_SIZE_KEY
from mpg.workflows.train import predict_project
from mpg.workflows.train.callbacks import RunCallbacks

POINT_COUNT, VOXEL_SIZE, DISC_RADIUS = 40_000, 0.05, 0.6


@pytest.fixture
def truth(tmp_path):
    """Write a wall of 2 m with a red disc, and return its points' class ids."""
    rng, cloud = np.random.default_rng(0), laspy.create(point_format=2)
    cloud.header.scales = [0.001] * 3
    x, z = rng.uniform(-1, 1, (2, POINT_COUNT))
    is_disc = np.hypot(x, z) < DISC_RADIUS
    cloud.x, cloud.y, cloud.z = x, rng.normal(0, 0.002, POINT_COUNT), z
    colours = np.where(is_disc[:, None], [50_000, 9000, 9000], 30_000)
    cloud.red, cloud.green, cloud.blue = (colours + rng.integers(0, 3000, colours.shape)).T
    cloud.write(tmp_path / "wall.las")
    return 1 + is_disc


@pytest.fixture
def project(truth, tmp_path):
    with Project.create(tmp_path / "project") as project:
        project.add_scan(tmp_path / "wall.las")
        project.set_setting(VOXEL_SIZE_KEY, VOXEL_SIZE)
        project.edit("Classes", scheme=project.scheme.adding("wall").adding("disc"))
        clicks = [Stroke(1, np.flatnonzero(truth == i)[:20], i, Origin.CLICK) for i in (1, 2)]
        project.edit("Clicks", clicks)
        yield project


def match_points(project, directory):
    working_set = prepare_scans(project.snapshot())[1]
    directory.mkdir()
    ColouredPoints(working_set, VOXEL_SIZE, VOXEL_SIZE, directory)
    save_matched_index(working_set, directory)
    return working_set


def predict_classes(project, image_revision):
    scans = prepare_scans(project.snapshot())
    scans.enable_image_features(image_revision)
    predict_project(project, scans, RunCallbacks.for_project(project, lambda _: None))
    return project.labelling(1).class_id


def test_matched_index_moves_the_border_into_the_voxels(project, truth, tmp_path):
    plain_error_count = np.sum(predict_classes(project, 1) != truth)
    match_points(project, tmp_path / "points")
    assert np.sum(predict_classes(project, 2) != truth) < plain_error_count / 2


def test_prediction_stays_current_when_the_matched_index_appears_or_is_deleted(project, tmp_path):
    plain = predict_classes(project, 1)
    working_set = match_points(project, tmp_path / "points")
    assert np.array_equal(predict_classes(project, None), plain)
    matched = predict_classes(project, 2)
    find_matched_index(working_set).unlink()
    assert np.array_equal(predict_classes(project, None), matched)


def test_matched_index_keeps_each_voxels_own_point_and_is_absent_if_truncated(project, tmp_path):
    working_set = match_points(project, tmp_path / "points")
    path, block = find_matched_index(working_set), working_set.blocks[0].block
    assert np.array_equal(np.load(path)[block.point_indices], np.arange(len(block)))
    path.write_bytes(path.read_bytes()[:1000])
    assert find_matched_index(working_set) is None
