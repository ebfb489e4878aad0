"""Read access to a scan's cached working set: its voxels, patches and features, by block."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from mpg.arrays import map_array
from mpg.geometry.checksums import compute_checksum
from mpg.geometry.feature_table import FeatureTable
from mpg.geometry.features import get_feature_mask
from mpg.geometry.patches import MISSING_FEATURE, Patches
from mpg.geometry.record_file import map_record
from mpg.geometry.voxels import LATTICE_PADDING, Lattice, get_missing_attributes
from mpg.scans import Scan

MANIFEST_FILE, INDEX_FILE = "manifest.json", "voxel_of_point.npy"
VOXELS_FILE, PATCHES_FILE = "voxels.npy", "patches.npy"  # in each block's directory


@dataclass(frozen=True, eq=False)
class Block:
    """Holds V voxels: a block's own, and a halo of neighbouring voxels that gives them context."""

    keys: np.ndarray  # (V,) int64, ascending
    positions: np.ndarray  # (V, 3) float32, in voxels
    point_indices: np.ndarray  # (V,) uint32: a point in each voxel, or `NEIGHBOUR_TILE_POINT`
    is_own: np.ndarray  # (V,) bool
    features: FeatureTable  # (V, F), which decodes to float32

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def feature_names(self) -> np.ndarray:
        return self.features.names

    def find_voxels(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the `keys` in this block or its halo, and their voxel indices."""
        voxels = np.minimum(np.searchsorted(self.keys, keys), len(self) - 1)
        found = np.flatnonzero(self.keys[voxels] == keys)
        return found, voxels[found]

    def get_features(self, patches: Patches, voxels: np.ndarray) -> np.ndarray:
        """Return the (N, G) features of the voxels' patches, with per-voxel values where stored."""
        rows, names = (
            patches.features[patches.patch_of_voxel[voxels]],
            patches.feature_names.tolist(),
        )
        columns = [names.index(name) for name in self.feature_names.tolist()]
        rows[:, columns] = self.features.to_fixed_point()[voxels]
        return rows


@dataclass(frozen=True)
class BlockFiles:
    """Locates one block's files. Each access maps them again, so idle blocks use no memory."""

    directory: Path
    voxel_slice: slice  # the indices of its own voxels in the whole scan
    checksum: int
    rebuild_cache: Callable[[str], None] = field(compare=False)  # rebuilds the same working set

    def get_ownership_mask(self, voxels: np.ndarray) -> np.ndarray:
        """Return which of the scan's voxel indices `voxels` belong to this block."""
        return (self.voxel_slice.start <= voxels) & (voxels < self.voxel_slice.stop)

    @property
    def block(self) -> Block:
        return map_record(Block, self._verified_directory / VOXELS_FILE)

    @property
    def patches(self) -> Patches:
        return map_record(Patches, self._verified_directory / PATCHES_FILE)

    @cached_property
    def _verified_directory(self) -> Path:
        """Return the block's directory, after rebuilding the cache if its checksum differs."""
        if compute_checksum(self.directory) != self.checksum:
            self.rebuild_cache(self.directory.name)
        return self.directory


class WorkingSet:
    """Gives access to a scan's blocks. Voxels are indexed block by block, and then by key."""

    def __init__(self, scan: Scan, directory: Path, rebuild_cache: Callable[[str], None]) -> None:
        manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
        self.scan, self.directory = scan, directory
        self.lattice = Lattice.from_scan(scan, manifest["voxel_size"])
        self.missing_attributes = get_missing_attributes(scan)
        self.index_name: str = manifest["index_name"]  # a hash of `voxel_of_point`
        self.blocks = [
            BlockFiles(
                directory / name, slice(*voxel_range), manifest["checksums"][name], rebuild_cache
            )
            for name, voxel_range in manifest["blocks"].items()
        ]
        self.voxel_count: int = self.blocks[-1].voxel_slice.stop

    @property
    def index_path(self) -> Path:
        return self.directory / INDEX_FILE

    @property
    def voxel_of_point(self) -> np.ndarray:
        """Return the (N,) voxel index of each point of the scan, or -1 if it is unusable."""
        return map_array(self.index_path)

    def compute_keys(self, points: np.ndarray) -> np.ndarray:
        """Return each point's voxel key, for `Block.find_voxels`, or -1 if it is unusable."""
        is_usable = self.scan.usable[points]
        placeholder = self.scan.bounds[0].astype(np.float32)
        xyz = np.where(is_usable[:, None], self.scan.xyz[points], placeholder)
        return np.where(is_usable, self.lattice.compute_keys(xyz), -1)

    def compute_neighbour_keys(self, tile: Scan, points: np.ndarray) -> np.ndarray:
        """Return this scan's voxel keys for `points` of another `tile`, or -1 if out of range."""
        xyz = tile.xyz[points] + (tile.frame.origin - self.scan.frame.origin)
        padding = np.array([[-LATTICE_PADDING], [LATTICE_PADDING]]) * self.lattice.voxel_size
        clipped = xyz.clip(*self.scan.core_bounds + padding)
        keys = self.lattice.compute_keys(clipped.astype(np.float32))
        return np.where((clipped == xyz).all(axis=1), keys, -1)

    def get_features(self, voxels: np.ndarray) -> np.ndarray:
        """Return the (N, G) features of any `voxels`, with `MISSING_FEATURE` where unmeasured."""
        names = self.blocks[0].patches.feature_names
        features = np.empty((len(voxels), len(names)), np.int16)
        for files in self.blocks:
            if np.any(is_owned := files.get_ownership_mask(voxels)):
                block = files.block
                rows = np.flatnonzero(block.is_own)[voxels[is_owned] - files.voxel_slice.start]
                features[is_owned] = block.get_features(files.patches, rows)
        features[:, ~get_feature_mask(names, self.missing_attributes)] = MISSING_FEATURE
        return features

    def find_block_indices(self, voxels: np.ndarray) -> np.ndarray:
        """Return the index in `blocks` of the block that owns each of `voxels`."""
        stops = [files.voxel_slice.stop for files in self.blocks]
        return np.searchsorted(stops, voxels, side="right")

    def find_owning_blocks(self, points: np.ndarray) -> list[BlockFiles]:
        """Return the blocks that own any of the point indices `points`."""
        voxels = self.voxel_of_point[points]
        return [files for files in self.blocks if np.any(files.get_ownership_mask(voxels))]
