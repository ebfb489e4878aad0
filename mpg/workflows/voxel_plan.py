"""The rule that gives each scan its voxel size. It has no heavy imports, for the window."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

SIMILAR_SIZE_RATIO = 2.0  # a scan takes a shared size that is within this factor of its own
LADDER_BASE_SIZE = 0.04  # metres; a scan without a similar shared size gets this times 2**k
MIN_SIZE_PER_SPACING = 0.55  # smaller voxels would be left without neighbours
MAX_HALVING_COUNT = 6


@dataclass(frozen=True)
class VoxelPlan:
    """Features are in voxel units, so scans of similar point spacing share one voxel size."""

    shared_sizes: tuple[float, ...]  # metres
    is_fixed: bool = False  # the user or a starting model has set the only size
    halving_count: int = 0  # how often dense scans halve their size, to resolve thin classes
    pinned_scan_ids: frozenset[int] = frozenset()  # these keep `shared_sizes[0]` regardless
    reference_digest: str = field(default="", compare=False)  # of the scans that were measured

    @property
    def finest_size(self) -> float:
        """The size that identifies the plan in reports, models and checkpoints."""
        return min(self.shared_sizes, default=LADDER_BASE_SIZE) / 2**self.halving_count

    def has_size(self, voxel_size: float) -> bool:
        """Return whether a network that was trained at `voxel_size` suits this plan."""
        return voxel_size * 2**self.halving_count in self.shared_sizes

    def is_pinned(self, scan_id: int) -> bool:
        """Return whether the scan takes `shared_sizes[0]` whatever its spacing."""
        return self.is_fixed or scan_id in self.pinned_scan_ids

    def find_shared_size(self, natural_size: float) -> float | None:
        """Return the nearest shared size, or None if it is not similar to `natural_size`."""
        ratios = ((compute_ratio(size, natural_size), size) for size in self.shared_sizes)
        ratio, size = min(ratios, default=(math.inf, None))
        return size if ratio <= SIMILAR_SIZE_RATIO else None

    def get_base_size(self, natural_size: float) -> float:
        """Return the voxel size, before any halving, of a scan with this `natural_size`."""
        ladder_size = LADDER_BASE_SIZE * 2.0 ** round(math.log2(natural_size / LADDER_BASE_SIZE))
        return self.find_shared_size(natural_size) or ladder_size

    def get_voxel_size(self, natural_size: float, spacing: float) -> float:
        """Return the voxel size of a scan that is not pinned."""
        size = self.get_base_size(natural_size)
        for _ in range(self.halving_count):
            if is_dense(natural_size, spacing) and size / 2 >= MIN_SIZE_PER_SPACING * spacing:
                size /= 2
        return size

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. A fixed plan is stored as its size alone."""
        return {
            "shared_sizes": list(self.shared_sizes),
            "halving_count": self.halving_count,
            "pinned_scan_ids": sorted(self.pinned_scan_ids),
            "reference_digest": self.reference_digest,
        }

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        """Parse `to_json`'s form. Raises LookupError, TypeError or ValueError if malformed."""
        sizes, halving_count = tuple(map(float, stored["shared_sizes"])), stored["halving_count"]
        if not (sizes and all(0 < size < math.inf for size in sizes)):
            raise ValueError(f"shared_sizes={sizes} must be positive lengths")
        if halving_count not in range(MAX_HALVING_COUNT + 1):
            raise ValueError(f"halving_count={halving_count} is out of range")
        return cls(
            shared_sizes=sizes,
            halving_count=int(halving_count),
            pinned_scan_ids=frozenset(stored["pinned_scan_ids"]),
            reference_digest=str(stored["reference_digest"]),
        )


def is_dense(natural_size: float, spacing: float) -> bool:
    """Return whether the minimum voxel size, and not the spacing, has set `natural_size`."""
    return spacing < 0.9 * natural_size  # more than its rounding to two digits


def compute_ratio(first: float, second: float) -> float:
    """Return the larger of two positive lengths divided by the smaller."""
    return max(first / second, second / first)
