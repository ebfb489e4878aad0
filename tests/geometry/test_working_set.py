import json
import zlib
from pathlib import Path

import laspy
import numpy as np
import pytest

from mpg.arrays import find_first_indices
from mpg.demo import Street
from mpg.errors import ScanError
from mpg.geometry.building import open_working_set
from mpg.geometry.checksums import compute_checksum
from mpg.geometry.voxels import estimate_voxel_size
from mpg.scans import load_scan

VOXEL_SIZE = 0.06


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("street")


@pytest.fixture(scope="module")
def street(directory):
    return load_scan(Street(points=200_000).write(directory / "street.las"), directory)


@pytest.fixture(scope="module")
def single_block(street, directory):
    return open_working_set(street, directory / "whole", VOXEL_SIZE)


def create_scan(xyz, directory):
    cloud = laspy.create(point_format=6, file_version="1.4")
    cloud.header.scales = np.full(3, 1e-4)
    cloud.x, cloud.y, cloud.z = np.asarray(xyz, float).T
    cloud.write(directory / "points.las")
    return load_scan(directory / "points.las", directory)


def gather_by_point(working_set, get_values):
    values = [get_values(files.block)[files.block.is_own] for files in working_set.blocks]
    return np.concatenate(values)[working_set.voxel_of_point]


def test_voxel_index_maps_each_point_to_its_voxel(street, single_block):
    centres = gather_by_point(single_block, lambda block: block.positions) * VOXEL_SIZE
    assert np.abs(centres - street.xyz).max() <= VOXEL_SIZE
    block = single_block.blocks[0].block
    assert np.array_equal(single_block.voxel_of_point[block.point_indices], np.arange(len(block)))


def test_split_blocks_match_single_block(street, single_block, directory):
    split = open_working_set(
        street, directory / "cut", VOXEL_SIZE, block_voxels=single_block.voxel_count // 4
    )
    assert len(single_block.blocks) == 1 and len(split.blocks) >= 4
    assert split.voxel_count == single_block.voxel_count
    expected_keys = gather_by_point(single_block, lambda block: block.keys)
    assert np.array_equal(gather_by_point(split, lambda block: block.keys), expected_keys)
    features = gather_by_point(split, lambda block: block.features)
    expected_features = gather_by_point(single_block, lambda block: block.features)
    assert np.mean(np.abs(features - expected_features) > 0.05) < 0.01


def test_voxels_are_independent_of_point_order(street, single_block, directory, tmp_path):
    cloud = laspy.read(directory / "street.las")
    order = np.random.default_rng(0).permutation(len(street))
    cloud.points = cloud.points[order]
    cloud.write(tmp_path / "shuffled.las")
    shuffled = open_working_set(
        load_scan(tmp_path / "shuffled.las", tmp_path), tmp_path, VOXEL_SIZE
    )
    assert np.mean(shuffled.voxel_of_point == single_block.voxel_of_point[order]) > 0.999
    assert shuffled.voxel_count == single_block.voxel_count


def test_patches_rarely_mix_classes(single_block):
    truth, patches = Street(points=200_000).get_true_codes(), single_block.blocks[0].patches
    class_counts = np.zeros((len(patches), 256))
    np.add.at(class_counts, (patches.patch_of_voxel[single_block.voxel_of_point], truth), 1)
    assert len(patches) < single_block.voxel_count / 4
    assert class_counts.max(axis=1).sum() / len(truth) > 0.93
    assert np.array_equal(patches.patch_of_voxel[patches.central_voxels], np.arange(len(patches)))


@pytest.mark.parametrize(
    "xyz",
    [
        [[1, 2, 3]],
        [[1, 2, 3]] * 50,
        [[0, 0, 0], [1, 0, 0]],
        [[x / 10, 0, 0] for x in range(200)],
        [[x % 2 * 3000 + x / 50, x % 7 / 10, 0] for x in range(400)],
    ],
    ids=["one point", "duplicates", "two points", "a line", "kilometres apart"],
)
def test_degenerate_scans_have_finite_features(xyz, tmp_path):
    scan = create_scan(xyz, tmp_path)
    working_set = open_working_set(scan, tmp_path, estimate_voxel_size(scan))
    assert np.array_equal(working_set.voxel_of_point >= 0, scan.usable)
    for files in working_set.blocks:
        assert np.isfinite(files.block.features).all()
        assert files.patches.averaging_matrix.sum(axis=1) == pytest.approx(1)


@pytest.mark.parametrize(("spacing", "expected"), [(0.3, 0.42), (0.1, 0.14), (0.02, 0.04)])
def test_voxel_size_follows_point_spacing(spacing, expected, tmp_path):
    grid = np.argwhere(np.ones((250, 250, 1))) * spacing
    assert estimate_voxel_size(create_scan(np.repeat(grid, 2, axis=0), tmp_path)) == expected


@pytest.mark.parametrize("size", [0, -1, 1e-7, float("nan")])
def test_invalid_voxel_size_raises_scan_error(street, size, tmp_path):
    with pytest.raises(ScanError, match="Choose larger"):
        open_working_set(street, tmp_path, size)


@pytest.mark.parametrize("name", ["0/patches.npy", "voxel_of_point.npy", "manifest.json"])
def test_corrupt_cache_is_rebuilt_before_use(name, tmp_path):
    scan = load_scan(Street(points=5000).write(tmp_path / "street.las"), tmp_path)
    working_set = open_working_set(scan, tmp_path, 0.3)
    path = working_set.directory / name
    original_bytes = path.read_bytes()
    path.write_bytes(original_bytes[:-4] + b"\xff\xff\xff\x7f")
    reopened = open_working_set(scan, tmp_path, 0.3)
    assert reopened.index_name == working_set.index_name
    assert reopened.blocks[0].patches.patch_of_voxel.max() < reopened.voxel_count
    assert path.read_bytes() == original_bytes


def test_cache_in_another_encoding_is_rebuilt_in_place(tmp_path):
    scan = load_scan(Street(points=5000).write(tmp_path / "street.las"), tmp_path)
    directory = open_working_set(scan, tmp_path, 0.3).directory
    original_text = (directory / "manifest.json").read_text()
    manifest = json.loads(original_text)
    del manifest["encoding"], manifest["seal"]
    manifest["seal"] = zlib.crc32(json.dumps(manifest).encode())
    (directory / "manifest.json").write_text(json.dumps(manifest))
    assert open_working_set(scan, tmp_path, 0.3).directory == directory
    assert (directory / "manifest.json").read_text() == original_text


def test_cache_takes_at_most_110_bytes_a_voxel(single_block):
    byte_count = sum(path.stat().st_size for path in single_block.directory.glob("0/*"))
    assert byte_count <= 110 * single_block.voxel_count


@pytest.mark.parametrize("offset", [(900, 0, 0), (-150_000, 190_000, 0), (0, 0, 200_000)])
def test_distant_points_get_separate_voxels(offset, tmp_path):
    core = np.random.default_rng(0).random((5000, 3)) * [5, 5, 1]
    scan = create_scan(np.vstack([core, core[:20] + offset]), tmp_path)
    working_set = open_working_set(scan, tmp_path, estimate_voxel_size(scan))
    voxels = working_set.voxel_of_point
    assert working_set.lattice.voxel_size < 0.5 and len(working_set.blocks) <= 5
    assert voxels.min() >= 0 and not set(voxels[:5000]) & set(voxels[5000:])
    assert np.isfinite(gather_by_point(working_set, lambda block: block.features)).all()
    positions = gather_by_point(working_set, lambda block: block.positions)
    assert np.abs(positions - scan.xyz / working_set.lattice.voxel_size).max() < 1.5


def test_cache_ignores_macos_attribute_files(tmp_path, monkeypatch):
    def open_with_attribute_file(path, mode="r", *args, original_open=Path.open, **kwargs):
        if mode == "ab":
            path.with_name(f"._{path.name}").write_bytes(b"attributes")
        return original_open(path, mode, *args, **kwargs)

    scan = create_scan(np.random.default_rng(0).random((500, 3)), tmp_path)
    monkeypatch.setattr(Path, "open", open_with_attribute_file)
    (files,) = open_working_set(scan, tmp_path, 0.1).blocks
    (files.directory / "._voxels.npy").write_bytes(b"attributes")
    assert compute_checksum(files.directory) == files.checksum


@pytest.mark.parametrize("key_count", [0, 1, 5000])
def test_first_indices_match_numpy(key_count):
    keys = np.random.default_rng(0).integers(-50, 50, key_count)
    assert np.array_equal(find_first_indices(keys), np.unique(keys, return_index=True)[1])
