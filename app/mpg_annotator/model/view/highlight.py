"""The highlighting of points that an edit would change, or has changed."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mpg_annotator.model.view.colour_maps import parse_hex_colours

HIGHLIGHT_COLOUR = "#FF3DF2"  # a colour that scans rarely have
HIGHLIGHT_OPACITY = 0.7


@dataclass(frozen=True, eq=False)
class Highlight:
    """A set of points that is tinted with `colour`, on top of the overlay."""

    point_indices: Mapping[int, np.ndarray]  # source indices in any order, by scan id
    colour: str = HIGHLIGHT_COLOUR

    def tint_colours(self, scan_id: int, point_indices: np.ndarray, rgb: np.ndarray) -> np.ndarray:
        """Return the (N, 3) `rgb` of a scan's `point_indices`, tinted where it is highlighted."""
        if scan_id not in self.point_indices:
            return rgb
        is_highlighted = np.isin(point_indices, self.point_indices[scan_id])
        tint = HIGHLIGHT_OPACITY * parse_hex_colours([self.colour])
        tinted = rgb.copy()
        tinted[is_highlighted] = (1 - HIGHLIGHT_OPACITY) * rgb[is_highlighted] + tint
        return tinted
