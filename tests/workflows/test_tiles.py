"""Comparing a scan that is split into tiles with the same scan unsplit."""

from types import SimpleNamespace

import laspy
import numpy as np
import pytest
from scipy.spatial import cKDTree

from mpg.demo import Street, write_demo
from mpg.geometry.halo import NEIGHBOUR_TILE_POINT
from mpg.project import Origin, Project, Stroke
from mpg.scans.tiling import find_adjacent_tiles
from mpg.workflows.apply import apply_model
from mpg.workflows.learning.preparation import prepare_scans
from mpg.workflows.project_setup import populate_project
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.segment import segment
from mpg.workflows.settings import VOXEL_SIZE_KEY
from mpg.workflows.train import train_project

PREVIEW, VOXEL_SIZE = TrainingOptions(effort="preview"), 0.1


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """Return a street, its two halves, and the pairs of neighbouring points across the boundary."""
    directory = tmp_path_factory.mktemp("split")
    demo = write_demo(directory, Street(60_000))
    cloud = laspy.read(demo.scan)
    xyz = cloud.xyz
    is_east = xyz[:, 0] > np.median(xyz[:, 0])
    halves = [directory / "west.las", directory / "east.las"]
    for path, mask in zip(halves, (~is_east, is_east)):
        laspy.LasData(cloud.header, cloud.points[mask]).write(path)
    xyz = np.concatenate([xyz[~is_east], xyz[is_east]])
    pairs, west_count = (
        cKDTree(xyz).query_pairs(VOXEL_SIZE, output_type="ndarray"),
        np.sum(~is_east),
    )
    return SimpleNamespace(
        demo=demo,
        halves=halves,
        order=np.argsort(is_east, kind="stable"),  # the street's points, as the halves have them
        pairs=pairs[(pairs[:, 0] < west_count) & (pairs[:, 1] >= west_count)],
        west_count=west_count,
    )


def create_project(scans, directory, **files):
    project = Project.create(directory)
    populate_project(project, scans, **files)
    project.set_setting(VOXEL_SIZE_KEY, VOXEL_SIZE)
    return project


def compute_shape_features(scans, directory):
    """Return each point's local shape features, and the number of halo voxels."""
    with create_project(scans, directory) as project:
        prepared = prepare_scans(project.snapshot())
        rows, halo_count = [], 0
        for working_set in (prepared[scan_id] for scan_id in project.scans):
            (block,) = (files.block for files in working_set.blocks)
            is_local = [
                name.startswith(("thickness@", "over_lowest@")) for name in block.feature_names
            ]
            rows.append(block.features[block.is_own][working_set.voxel_of_point][:, is_local])
            halo_count += np.sum(block.point_indices == NEIGHBOUR_TILE_POINT)
        return np.concatenate(rows), halo_count


def test_halo_features_at_boundary_match_unsplit_scan(split, tmp_path):
    unsplit = compute_shape_features([split.demo.scan], tmp_path / "whole")[0][split.order]
    with_halo, halo_count = compute_shape_features(split.halves, tmp_path / "together")
    without_halo = np.concatenate(
        [compute_shape_features([half], tmp_path / half.stem)[0] for half in split.halves]
    )
    boundary_points = np.unique(split.pairs)
    changed_fractions = [
        np.mean(np.abs(values - unsplit)[boundary_points] > 0.05)
        for values in (with_halo, without_halo)
    ]
    assert (
        halo_count and changed_fractions[0] < 0.07 and changed_fractions[1] > 0.2
    )  # the boundary splits some voxels


def test_overlapping_scans_have_no_halo(split, tmp_path):
    cloud = laspy.read(split.demo.scan)
    low, high = np.percentile(cloud.x, (40, 60))
    for name, mask in (("a.las", cloud.x < high), ("b.las", cloud.x > low)):
        laspy.LasData(cloud.header, cloud.points[np.asarray(mask)]).write(tmp_path / name)
    assert (
        compute_shape_features([tmp_path / "a.las", tmp_path / "b.las"], tmp_path / "project")[1]
        == 0
    )


def test_find_adjacent_tiles_returns_only_touching_tiles():
    corners = np.array([[0, 0], [10, 0], [10.1, 10.1], [25, 0], [1, 1], [np.nan, 0]])
    assert find_adjacent_tiles(np.stack([corners, corners + 10], axis=1), 0) == [1, 2]


def test_click_propagates_across_tile_boundary(split, tmp_path):
    with create_project(split.halves, tmp_path / "project", classes=split.demo.classes) as project:
        split_indices = np.argsort(split.order)
        for click in Street(60_000).clicks():
            tile, point = divmod(int(split_indices[click.point]), split.west_count)
            project.click(1 + tile, point, project.scheme.find(click.code).id)
        project.edit("Add", scheme=project.scheme.adding("poster"))
        scans = prepare_scans(project.snapshot())
        block = scans[2].blocks[0].block
        found_indices, voxels = block.find_voxels(
            scans[2].compute_neighbour_keys(scans[1].scan, split.pairs[:, 0])
        )
        clicked_point, neighbour_point = split.pairs[
            found_indices[block.point_indices[voxels] == NEIGHBOUR_TILE_POINT][0]
        ]
        project.click(1, int(clicked_point), project.scheme.last_id)
        train_project(project, PREVIEW)
        assert (
            project.labelling(2).class_id[neighbour_point - split.west_count]
            == project.scheme.last_id
        )


def test_apply_model_on_tiles_matches_unsplit_scan(split, tmp_path):
    segment([split.demo.scan], split.demo.clicks, tmp_path, options=PREVIEW, voxel_size=VOXEL_SIZE)

    def predict_codes(scans, name):
        output_files = apply_model(tmp_path / "model", scans, tmp_path / name)
        return np.concatenate([laspy.read(path).classification for path in output_files])

    unsplit, tiles = (
        predict_codes([split.demo.scan], "whole")[split.order],
        predict_codes(split.halves, "tiles"),
    )
    without_halo = np.concatenate([predict_codes([half], half.stem) for half in split.halves])
    boundary_mismatches = [
        np.mean(np.not_equal(*values[split.pairs.T])) for values in (unsplit, tiles, without_halo)
    ]
    assert np.mean(unsplit == tiles) > 0.95
    assert boundary_mismatches[1] < min(boundary_mismatches[0] + 0.03, boundary_mismatches[2])


def count_false_borders(split, scans, directory):
    """Return how many pairs of one class across the cut the preview separates, in three runs."""
    truth, false_count = Street(60_000).get_true_codes()[split.order], 0
    pairs = split.pairs[np.equal(*truth[split.pairs.T])]
    with create_project(scans, directory, classes=split.demo.classes) as project:
        for seed in range(3):
            rng, strokes = np.random.default_rng(seed), []
            for code in np.unique(truth):
                point = int(rng.choice(np.flatnonzero(truth == code)))
                scan_id, point = (
                    (1, split.order[point])
                    if len(scans) == 1
                    else (1 + (point >= split.west_count), point % split.west_count)
                )
                class_id = project.scheme.find(int(code)).id
                strokes.append(Stroke(scan_id, np.array([point]), class_id, Origin.CLICK))
            project.edit("Clicks", strokes)
            train_project(project, PREVIEW)
            class_ids = np.concatenate([project.labelling(i).class_id for i in project.scans])
            class_ids = class_ids[split.order] if len(scans) == 1 else class_ids
            false_count += np.sum(np.not_equal(*class_ids[pairs.T]))
    return false_count


def test_tiles_have_few_more_false_borders_than_the_unsplit_scan(split, tmp_path):
    unsplit_count = count_false_borders(split, [split.demo.scan], tmp_path / "whole")
    assert count_false_borders(split, split.halves, tmp_path / "tiles") <= 1.5 * unsplit_count
