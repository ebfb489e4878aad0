"""Masks that need no model: the connected regions of similar colour or depth around clicks."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from mpg.selection.prompts import Prompts, ScoredMask
from mpg.selection.view_image import ViewImage

COLOUR_TOLERANCES = (0.12, 0.25)  # RGB distances from the clicked pixel
COLOUR_SCORE = 0.3
DEPTH_LEVELS = np.geomspace(0.015, 2.0, 18)  # metres from the clicked surface
MIN_BASIN_AREA = 0.4  # square metres
MAX_BASIN_FRACTION = 0.25  # of the view
SPILL_RATIO = 2.0  # of the areas at successive levels, from which a region has leaked


def find_colour_masks(view: ViewImage, prompts: Prompts) -> list[ScoredMask]:
    """Return the regions whose colour is that of the clicked pixels, one for each tolerance."""
    colours = ndimage.uniform_filter(view.colours[::2, ::2], (3, 3, 1))
    masks = np.zeros((len(COLOUR_TOLERANCES), *view.depths.shape), bool)
    for prompt in prompts:
        differences = colours - colours[prompt.pixel_index]
        squared_distances = np.einsum("ijk,ijk->ij", differences, differences)
        for mask, tolerance in zip(masks, COLOUR_TOLERANCES):
            is_similar = squared_distances < tolerance**2
            mask[_find_component(is_similar, prompt.pixel_index)] = prompt.is_included
    return [ScoredMask(mask, COLOUR_SCORE) for mask in masks]


def find_relief_masks(view: ViewImage, prompts: Prompts, inward: np.ndarray) -> list[ScoredMask]:
    """Return one mask of the recesses or projections at `prompts`, or none if they have none.

    `inward` is the (3,) unit vector into their wall.
    """
    # Each cell holds the extreme of 2 x 2 pixels, which closes thin leaks such as joints.
    depths = view.positions @ inward.astype(np.float32)
    corners = [depths[row::2, column::2] for row in (0, 1) for column in (0, 1)]
    height_maps = [-np.fmin.reduce(corners), np.fmax.reduce(corners)]
    mask, scores = np.zeros_like(corners[0], bool), []
    for prompt in prompts:
        row, column = prompt.pixel_index
        cell_area = (2 / float(view.camera.get_scales(view.depths[row, column]))) ** 2
        basins = [
            basin
            for heights in height_maps
            for basin in _iter_basins(heights, (row // 2, column // 2), cell_area)
        ]
        if basin := max(basins, key=lambda basin: basin.score, default=None):
            mask[basin.mask] = prompt.is_included
            scores.append(basin.score)
    mask = ndimage.maximum_filter(mask.repeat(2, axis=0).repeat(2, axis=1), 3)
    return [ScoredMask(mask, min(scores))] if scores else []


def _iter_basins(
    heights: np.ndarray, cell: tuple[int, int], cell_area: float
) -> Iterator[ScoredMask]:
    """Flood (H, W) `heights` from `cell`, and yield the flooded region before each spill.

    NaN cells are barriers. A region's score rises with the size of the spill.
    """
    region, area = np.zeros_like(heights, bool), 0.0
    for level in heights[cell] + DEPTH_LEVELS:
        next_region = _find_component(heights < level, cell)
        cell_count = np.count_nonzero(next_region)
        if area > MIN_BASIN_AREA and cell_count * cell_area > SPILL_RATIO * area:
            yield ScoredMask(region, 1 - area / (cell_count * cell_area))
        if cell_count > MAX_BASIN_FRACTION * heights.size:
            return
        region, area = next_region, cell_count * cell_area


def _find_component(is_member: np.ndarray, pixel_index: tuple[int, int]) -> np.ndarray:
    """Return the (H, W) mask of the component of `is_member` that holds a pixel; maybe empty."""
    components, _ = ndimage.label(is_member)
    return is_member & (components == components[pixel_index])
