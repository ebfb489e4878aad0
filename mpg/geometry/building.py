"""Building a scan's working set one block at a time, and caching it on disk."""

import hashlib
import json
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from mpg.arrays import load_array
from mpg.atomic import remove_path, replace_atomically
from mpg.errors import ScanError
from mpg.geometry.block_points import append_points_by_block, read_block_points
from mpg.geometry.checksums import compute_checksum
from mpg.geometry.feature_table import FeatureTable
from mpg.geometry.features import compute_descriptors
from mpg.geometry.halo import compute_cell_keys, extract_halo
from mpg.geometry.layout import BLOCK_VOXELS, BlockLayout
from mpg.geometry.patches import build_patches
from mpg.geometry.record_file import save_record
from mpg.geometry.voxels import CHANNELS, Lattice, Voxels, iter_usable_points, sort_unique, voxelise
from mpg.geometry.working_set import (
    INDEX_FILE,
    MANIFEST_FILE,
    PATCHES_FILE,
    VOXELS_FILE,
    Block,
    WorkingSet,
)
from mpg.memory import release_freed_memory
from mpg.progress import Listener, Progress, ignore_event
from mpg.scans import Scan
from mpg.threads import THREAD_COUNT, map_in_threads

FEATURES_VERSION = 1  # a change invalidates saved models and caches
CACHE_VERSION = 2  # of the blocks and patches; a change also invalidates cached image features
ENCODING_VERSION = 1  # of the cached files; a change rebuilds the same working set in place
NETWORK_FEATURES = (
    *CHANNELS,
    *("density", "over_floor", "under_roof", "stack", "stack_fill", "inland"),
    *(f"over_lowest@{window}" for window in (1, 3, 9)),
    *(f"under_highest@{window}" for window in (1, 3, 9)),
    *(f"over_ground@{window}" for window in (9, 27, 63)),
    *(f"{name}@{scale}" for name in ("thickness", "levelness") for scale in range(5)),
    *(f"{name}@{scale}" for name in ("off_plane", "over_centre") for scale in range(4)),
    *(f"{name}@{scale}" for name in ("linearity", "length") for scale in (0, 2)),
    *("uprightness@1", "colour_variation@0", "intensity_variation@0"),
    *("colour_contrast@2", "intensity_contrast@2"),
)
MAX_CACHED_VERSIONS = 2  # a running training may still read the previous version
BLOCKS_PER_RELEASE = 8  # memory that is released to the system is slow to allocate again
_BLOCKS_IN_MEMORY = threading.Semaphore(min(THREAD_COUNT, 3))  # shared by all scans being built


def open_working_set(
    scan: Scan,
    cache_directory: Path,
    voxel_size: float,
    *,
    neighbours: Mapping[str, Callable[[], Scan]] | None = None,
    listener: Listener = ignore_event,
    task: str = "Preparing",
    block_voxels: int = BLOCK_VOXELS,
) -> WorkingSet:
    """Open the working set in `cache_directory`, building it if it is absent or corrupt.

    `neighbours` maps a name for each tile that may adjoin the scan to a function that opens it. A
    name must change when its tile does. `voxel_size` is in metres.
    """
    tiles = dict(sorted((neighbours or {}).items()))
    tiles_hash = hashlib.sha256(repr(list(tiles)).encode()).hexdigest()[:8]
    directory = (
        cache_directory / f"voxels-{voxel_size:g}-{tiles_hash}-v{FEATURES_VERSION}.{CACHE_VERSION}"
    )

    def rebuild_cache(entry_name: str) -> None:
        """Rebuild the working set under a lock, unless `entry_name` is intact by then."""
        cache_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_directory / "voxels.lock"):
            if not _is_intact(directory, entry_name):
                with replace_atomically(directory, durable=False) as temporary_directory:
                    temporary_directory.mkdir()
                    lattice = Lattice.from_scan(scan, voxel_size)
                    layout = BlockLayout.from_scan(scan, lattice, block_voxels)
                    _build_working_set(
                        scan, lattice, layout, tiles.values(), temporary_directory, listener, task
                    )
                by_age = sorted(
                    cache_directory.glob("voxels-*"), key=lambda path: path.stat().st_mtime
                )
                for outdated in by_age[:-MAX_CACHED_VERSIONS]:
                    remove_path(outdated)

    if not _is_intact(directory, INDEX_FILE):  # each block is checked when it is first used
        rebuild_cache(INDEX_FILE)
    return WorkingSet(scan, directory, rebuild_cache)


def _is_intact(directory: Path, entry_name: str) -> bool:
    """Return whether the manifest and the file or block `entry_name` are current and intact."""
    try:
        manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
        is_valid = manifest.pop("seal") == _compute_manifest_checksum(manifest)
        return (
            is_valid
            and manifest["encoding"] == ENCODING_VERSION
            and compute_checksum(directory / entry_name) == manifest["checksums"][entry_name]
        )
    except (OSError, ValueError, LookupError, AttributeError, TypeError):
        return False


def _compute_manifest_checksum(manifest: dict[str, object]) -> int:
    """Return the CRC-32 of the manifest's JSON text."""
    return zlib.crc32(json.dumps(manifest).encode())


def _build_working_set(
    scan: Scan,
    lattice: Lattice,
    layout: BlockLayout,
    tiles: Iterable[Callable[[], Scan]],
    directory: Path,
    listener: Listener,
    task: str,
) -> None:
    """Write the voxel index, each block's features and patches, and the manifest to `directory`."""
    listener(Progress(task, 0, 1))
    scratch_directory = directory / "scratch"
    voxel_ranges = _voxelise_blocks(
        scan, lattice, layout, scratch_directory, directory / INDEX_FILE
    )
    block_directories = [scratch_directory / str(block_index) for block_index in voxel_ranges]
    tile_halos = list(_extract_halos(scan, lattice, block_directories, tiles))

    def build_block(block_index: int) -> int:
        """Compute and save one block's features and patches, and return their checksum."""
        with _BLOCKS_IN_MEMORY:
            voxels, is_own = _load_block_with_halo(
                block_index, lattice, layout, scratch_directory, tile_halos
            )
            descriptors = compute_descriptors(voxels, lattice, layout.height_range)
            features = FeatureTable.from_columns(
                {name: descriptors.features[name] for name in NETWORK_FEATURES}
            )
            block = Block(
                voxels.keys, descriptors.positions, voxels.point_indices, is_own, features
            )
            (block_directory := directory / str(block_index)).mkdir()
            save_record(block, block_directory / VOXELS_FILE)
            save_record(build_patches(descriptors), block_directory / PATCHES_FILE)
        return compute_checksum(block_directory)

    checksums = {INDEX_FILE: compute_checksum(directory / INDEX_FILE)}
    for done_count, (block_index, checksum) in enumerate(
        zip(voxel_ranges, map_in_threads(build_block, voxel_ranges)), 1
    ):
        checksums[str(block_index)] = checksum
        if (len(voxel_ranges) - done_count) % BLOCKS_PER_RELEASE == 0:
            release_freed_memory()
        listener(Progress(task, done_count, len(voxel_ranges)))
    remove_path(scratch_directory)
    with (directory / INDEX_FILE).open("rb") as index_file:
        index_name = hashlib.file_digest(index_file, "sha256").hexdigest()[:16]
    blocks = {str(block_index): voxels for block_index, voxels in voxel_ranges.items()}
    manifest = {"voxel_size": lattice.voxel_size, "index_name": index_name, "blocks": blocks}
    manifest |= {"encoding": ENCODING_VERSION, "checksums": checksums}
    manifest["seal"] = _compute_manifest_checksum(manifest)
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest))


def _voxelise_blocks(
    scan: Scan, lattice: Lattice, layout: BlockLayout, scratch_directory: Path, index_path: Path
) -> dict[int, tuple[int, int]]:
    """Write the voxel index and each block's own voxels. Return each block's voxel index range."""
    scratch_directory.mkdir()
    occupied_blocks: set[int] = set()
    for points in iter_usable_points(scan):
        blocks = layout.find_blocks(lattice.compute_columns(scan.xyz.take(points, axis=0)))
        occupied_blocks.update(append_points_by_block(points, blocks, scratch_directory))
    # Filled before it is mapped: a full disk then raises an error, where a map would crash.
    np.save(index_path, np.broadcast_to(np.int32(-1), len(scan)))
    voxel_of_point = load_array(index_path, mmap_mode="r+")

    def voxelise_block(block_index: int) -> int:
        """Voxelise and save one block's points, and return its voxel count."""
        with _BLOCKS_IN_MEMORY:
            points = read_block_points(block_index, scratch_directory)
            voxels = voxelise(scan, points, lattice, voxel_of_point)
            voxels.save(scratch_directory / str(block_index))
            return len(voxels)

    block_indices = sorted(occupied_blocks)
    voxel_ranges, voxel_offset = {}, 0
    for block_index, voxel_count in zip(
        block_indices, map_in_threads(voxelise_block, block_indices)
    ):
        voxel_of_point[read_block_points(block_index, scratch_directory)] += voxel_offset
        voxel_ranges[block_index] = (voxel_offset, voxel_offset + voxel_count)
        voxel_offset += voxel_count
    return voxel_ranges


def _extract_halos(
    scan: Scan, lattice: Lattice, block_directories: list[Path], tiles: Iterable[Callable[[], Scan]]
) -> Iterator[Voxels]:
    """Yield the halo voxels that each readable, adjacent tile contributes to `scan`."""
    footprint_cells = None
    for open_tile in tiles:
        if footprint_cells is None:
            centres = (Voxels.load(directory).centres for directory in block_directories)
            footprint_cells = np.concatenate(
                [sort_unique(compute_cell_keys(lattice, xyz)) for xyz in centres]
            )
        with suppress(ScanError):  # reported when that tile itself is prepared
            if (voxels := extract_halo(scan, lattice, footprint_cells, open_tile())) is not None:
                yield voxels


def _load_block_with_halo(
    block_index: int,
    lattice: Lattice,
    layout: BlockLayout,
    scratch_directory: Path,
    tile_halos: list[Voxels],
) -> tuple[Voxels, np.ndarray]:
    """Return a block's own and halo voxels in key order, and a mask of its own."""
    parts = [Voxels.load(scratch_directory / str(block_index))]
    low, high = layout.get_halo_bounds(block_index)
    directories = filter(
        Path.exists,
        (scratch_directory / str(index) for index in layout.find_neighbours(block_index)),
    )
    for voxels in (*map(Voxels.load, directories), *tile_halos):
        columns = lattice.compute_columns(voxels.centres)
        parts.append(voxels[((low <= columns) & (columns < high)).all(axis=1)])
    combined = Voxels.concatenate(parts)
    order = np.argsort(combined.keys, kind="stable")
    # A voxel on a tile boundary occurs twice, and the stable sort keeps this scan's.
    order = order[np.diff(combined.keys[order], prepend=-1) != 0]
    return combined[order], order < len(parts[0])
