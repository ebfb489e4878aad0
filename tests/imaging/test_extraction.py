"""Tests of view planning and of the lifting of tokens to patches.

The encoder here returns each token's mean colour, so that the correct features are known.
"""

from functools import partial

import laspy
import numpy as np
import pytest

from mpg.demo import Street
from mpg.geometry.building import open_working_set
from mpg.geometry.voxels import COLOUR_CHANNELS, OPPONENT_FROM_RGB, estimate_voxel_size
from mpg.imaging.cameras import TOKEN_PIXELS
from mpg.imaging.extraction import FeatureExtractor
from mpg.imaging.feature_store import (
    CHANNEL_COUNT,
    get_feature_directory,
    load_image_features,
    save_image_features,
)
from mpg.imaging.scan_views import MIN_EXTRA_FRACTION, TOKENS_PER_POINT, ScanViews
from mpg.scans import load_scan

POINT_COUNT = 150_000


def encode_mean_colours(colours):
    row_count, column_count = np.floor_divide(colours.shape[:2], TOKEN_PIXELS)
    means = colours.reshape(row_count, TOKEN_PIXELS, column_count, TOKEN_PIXELS, 3).mean((1, 3))
    return np.tile(means, CHANNEL_COUNT // 3)


@pytest.fixture(scope="module")
def working_set(tmp_path_factory):
    directory = tmp_path_factory.mktemp("street")
    Street(POINT_COUNT).write(directory / "street.las")
    scan = load_scan(directory / "street.las", directory)
    return open_working_set(scan, directory, estimate_voxel_size(scan), block_voxels=40_000)


def extract_blocks(working_set, directory, order):
    directory.mkdir()
    extractor = FeatureExtractor(working_set, partial(map, encode_mean_colours), directory)
    indices = range(len(working_set.blocks))[::order]
    return [extractor.extract_block(index, lambda _: None) for index in indices][::order]


@pytest.fixture(scope="module")
def features(working_set, tmp_path_factory):
    return extract_blocks(working_set, tmp_path_factory.mktemp("features") / "forward", 1)


def test_scan_views_have_elevations_and_extra_views_within_the_budget(working_set):
    cameras = ScanViews.from_working_set(working_set).cameras
    assert {camera.is_perspective for camera in cameras} == {False, True}
    budget = TOKENS_PER_POINT * POINT_COUNT * (1 + MIN_EXTRA_FRACTION)
    assert sum(camera.token_count for camera in cameras) < 1.2 * budget


def test_extract_block_gives_patches_the_tokens_that_show_them(working_set, features):
    opponent = [files.patches.features[:, COLOUR_CHANNELS] for files in working_set.blocks]
    expected = np.concatenate(opponent) @ np.linalg.inv(OPPONENT_FROM_RGB)
    actual = np.concatenate(features)[:, :3]
    assert np.corrcoef(expected[:, 0] - expected[:, 2], actual[:, 0] - actual[:, 2])[0, 1] > 0.7


def test_extract_block_does_not_depend_on_the_order_of_blocks(working_set, features, tmp_path):
    assert len(features) > 1
    assert all(map(np.array_equal, features, extract_blocks(working_set, tmp_path / "back", -1)))


def test_extract_block_agrees_with_the_adjacent_block_in_their_overlap(working_set, features):
    first, second = working_set.blocks[:2]
    found, second_voxels = second.block.find_voxels(first.block.keys)
    first_rows = features[0][first.patches.patch_of_voxel[found], :3]
    second_rows = features[1][second.patches.patch_of_voxel[second_voxels], :3]
    assert len(found) > 1000
    assert np.median(np.abs(first_rows - second_rows)) < 0.05 * first_rows.std()


def test_extract_block_agrees_with_the_adjacent_tile_that_has_another_exposure(tmp_path):
    cloud = laspy.read(Street(60_000).write(tmp_path / "street.las"))
    x = np.array(cloud.x)
    for name in ("red", "green", "blue"):  # a shadow over most of the eastern tile
        cloud[name] = cloud[name] // np.where(x > np.percentile(x, 72), 8, 1)
    scans = []
    for name, mask in (("west", x <= np.median(x)), ("east", x > np.median(x))):
        laspy.LasData(cloud.header, cloud.points[mask]).write(tmp_path / f"{name}.las")
        scans.append(load_scan(tmp_path / f"{name}.las", tmp_path))
    tiles = [
        open_working_set(
            scan, tmp_path / str(i), 0.1, neighbours={"tile": lambda i=i: scans[1 - i]}
        )
        for i, scan in enumerate(scans)
    ]
    means = []
    for tile in tiles:
        (features,), files = extract_blocks(tile, tile.directory / "points", 1), tile.blocks[0]
        voxel_x = files.block.positions[:, 0] * 0.1 + tile.scan.frame.origin[0]
        is_near_cut = np.abs(voxel_x - np.median(x)) < 0.5
        means.append(features[files.patches.patch_of_voxel[is_near_cut]].mean())
    assert means[0] == pytest.approx(means[1], abs=0.03)


@pytest.mark.parametrize("kept_bytes", [0, 20, 5000])
def test_load_image_features_treats_a_truncated_file_as_absent(working_set, features, kept_bytes):
    files = working_set.blocks[0]
    save_image_features(files, features[0])
    assert load_image_features(files).shape == features[0].shape
    (path,) = get_feature_directory(working_set.directory).iterdir()
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert load_image_features(files) is None
