"""The choice of the point-to-voxel index that is stored with a prediction."""

from pathlib import Path
from typing import NamedTuple

from mpg.imaging.point_matching import find_matched_index, get_matched_index_name
from mpg.project import Prediction, Result
from mpg.workflows.learning import ProjectPreview


class PointIndex(NamedTuple):
    """An index into a working set's voxels."""

    name: str
    path: Path
    equivalent_names: tuple[str, str]  # a prediction with either of these has the same voxels


def select_point_index(
    preview: ProjectPreview, scan_id: int, stored: Result[Prediction] | None
) -> PointIndex:
    """Return the matched index if image features are on and have made one, or else the plain one.

    While a class is locked, the index of `stored` is kept, since a change would move borders.
    """
    working_set, uses_matches = preview.scans[scan_id], preview.scans.uses_images
    names = plain_name, matched_name = working_set.index_name, get_matched_index_name(working_set)
    if stored and preview.snapshot.locked_class_ids:
        uses_matches = stored.provenance.index_name == matched_name
    if uses_matches and (path := find_matched_index(working_set)):
        return PointIndex(matched_name, path, names)
    return PointIndex(plain_name, working_set.index_path, names)
