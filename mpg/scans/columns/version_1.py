"""The column roles with which a version 1 project read its text scans.

Its labels and models refer to these roles, so the rules here must never change.
"""

from collections.abc import Sequence

import numpy as np

from mpg.scans.columns import FIELD_ROLES, KEEP
from mpg.scans.header import find_field

MAX_CLASS_COUNT = 32


def match_version_1_titles(titles: Sequence[str]) -> list[str] | None:
    """Return the roles that `titles`, without units, name; None unless they name x, y and z."""
    roles = [KEEP] * len(titles)
    for role in (*"xyzrgb", "intensity", "class"):
        if title := find_field(titles, FIELD_ROLES[role]):
            roles[titles.index(title)] = role
    if not set("rgb") <= set(roles):
        roles = [KEEP if role in ("r", "g", "b") else role for role in roles]
    return roles if set("xyz") <= set(roles) else None


def infer_version_1_roles(first_rows: np.ndarray, *, is_pts: bool) -> list[str]:
    """Return a role for each column of (N, C) `first_rows`."""
    index_count = int(_starts_with_point_numbers(first_rows))
    sample = first_rows[:, index_count:]
    column_count = sample.shape[1]
    roles = ["x", "y", "z"] + [KEEP] * (column_count - 3)
    is_byte = ((sample == sample.round()) & (sample >= 0) & (sample <= 255)).all(axis=0)
    starts = [start for start in (4, 3) if is_byte[start : start + 3].sum() == 3]
    if len(starts) == 2 and not is_pts:
        spreads = [np.ptp(sample[:, start : start + 3], axis=1).mean() for start in starts]
        starts = [3] if column_count > 7 or spreads[1] < spreads[0] else [4]
    if starts:
        roles[starts[0] : starts[0] + 3] = "rgb"
    if column_count == 4 or starts[:1] == [4]:
        is_categorical = is_byte[3] and len(set(sample[:, 3])) <= MAX_CLASS_COUNT
        roles[3] = KEEP if is_categorical and not is_pts else "intensity"
    return [KEEP] * index_count + roles


def _starts_with_point_numbers(sample: np.ndarray) -> bool:
    """Return whether the first column of (N, C) `sample` is a point index rather than x."""
    if sample.shape[1] < 4 or len(sample) < 3:
        return False
    first, second = sample.T[:2]
    return bool((first % 1 == 0).all() and (np.diff(first) > 0).all() and np.ptp(second % 1) > 0)
