"""Checking that a scan's unit and point spacing match the model that is to label it."""

from mpg.errors import ScanError
from mpg.progress import Listener, ignore_event
from mpg.project import Snapshot
from mpg.workflows.learning.resolution import ScanScale, measure_scan
from mpg.workflows.model_store import ModelCard, TrainingScan
from mpg.workflows.settings import find_starting_model

MAX_SPACING_PER_VOXEL = 4  # sparser points leave each voxel without neighbours
MAX_VOXEL_PER_SPACING = 100  # for a model that does not record its training scans
MAX_SCALE_WITHOUT_UNIT = 2.5  # below the 3.28 of feet against metres
MAX_SCALE_WITH_UNIT = 8.0  # below the 10 between metric units


def check_scan_fits_model(
    snapshot: Snapshot, scan_id: int, listener: Listener = ignore_event
) -> None:
    """Raise ScanError if the project's starting model would mislabel the scan for its scale."""
    if (directory := find_starting_model(snapshot)) is None:
        return
    card = ModelCard.load(directory)
    entry = next(entry for entry in snapshot.scans if entry.id == scan_id)
    scale = measure_scan(snapshot.paths, entry, listener)
    has_unit = bool(entry.orientation.metres_per_unit or entry.read_header().unit)
    max_scale = MAX_SCALE_WITH_UNIT if has_unit else MAX_SCALE_WITHOUT_UNIT
    if card.scans:
        fits = any(_is_similar(scale, scan, max_scale) for scan in card.scans)
        spacings = sorted(scan.spacing for scan in card.scans)
        spacing_range = " to ".join(dict.fromkeys(f"{spacings[end]:.2g}" for end in (0, -1)))
        expected = f"a spacing of {spacing_range} m"
    else:
        fits = 1 / MAX_VOXEL_PER_SPACING <= scale.spacing / card.voxel_size <= MAX_SPACING_PER_VOXEL
        expected = f"voxels of {card.voxel_size:g} m"
    if not fits:
        raise ScanError(
            f"{entry.name} does not fit the model: it has a point spacing of {scale.spacing:.2g} m "
            f"and a height of {scale.height:.3g} m, but the model was trained with {expected}. "
            "Give the scan's unit in metres with --unit (0.01 for centimetres, 0.3048 for feet, 1 "
            "for metres). If the unit is right, train a model on scans of this spacing."
        )


def _is_similar(scale: ScanScale, trained: TrainingScan, max_scale: float) -> bool:
    """Return whether a scan's scale is compatible with that of one training scan.

    A wrong unit scales both spacing and height by more than `max_scale`. Either alone differs for
    ordinary reasons.
    """
    ratios = (scale.spacing / trained.spacing, scale.height / trained.height)
    is_rescaled = min(ratios) > max_scale or max(ratios) < 1 / max_scale
    max_spacing = MAX_SPACING_PER_VOXEL * max(trained.spacing, trained.voxel_size)
    return not is_rescaled and scale.spacing <= max_spacing
