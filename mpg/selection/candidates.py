"""The conversion of masks to ranked candidates: the masks' volumes, and their rectangles."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from mpg.geometry.walls import Wall
from mpg.selection.connected_masks import find_colour_masks, find_relief_masks
from mpg.selection.prompts import Prompts, ScoredMask
from mpg.selection.regions import MaskRegion, Prism, Region, find_facing_axes
from mpg.selection.view_image import ViewImage

MIN_PIXELS = 6
MIN_PART_FRACTION = 0.1  # of a mask's largest part; smaller parts are noise
MAX_SAMPLE_PIXELS = 10_000
MAX_DEPTH_GAP = 0.6  # metres: surfaces that are further apart belong to different objects
MIN_LAYER_FRACTION = 0.2  # of a mask, for the front-most layer to be the object
MIN_THICKNESS, THICKNESS_SPACINGS = 0.1, 3  # of a visible surface, in metres and point spacings
RECTANGLE_DEPTH_MARGIN = 0.3  # metres, for frames and panes that the mask omits
RING_PIXELS = 4
SMALL_MASK_PIXELS = 400  # a user would zoom in to select anything smaller, so it scores less
MIN_CONTRAST = 0.15  # the weight of a mask that is level with its surroundings
MIN_RECTANGLE_FILL = 0.75  # a recess that fills more of its rectangle is taken to be one
ALTERNATIVE_FACTOR = 0.6  # on the score of the less likely of a mask and its rectangle
MISSED_PROMPT_FACTOR = 0.1
DUPLICATE_IOU = 0.93


@dataclass(frozen=True, eq=False)
class Candidate:
    """One object that the prompts may mean."""

    region: Region
    mask: np.ndarray  # (H, W) bool: its pixels in the view
    score: float


def list_candidates(
    view: ViewImage, prompts: Prompts, model_masks: list[ScoredMask], walls: list[Wall]
) -> list[Candidate]:
    """Return the distinct objects that `prompts` may mean, the likeliest first.

    `model_masks` are the segmenter's answers. If there are none, connected regions replace them.
    """
    masks = list(model_masks or find_colour_masks(view, prompts))
    if not np.isnan(position := view.positions[prompts[0].pixel_index]).any():
        masks += find_relief_masks(
            view, prompts, find_facing_axes(walls, position[None], view.camera.forward)[2]
        )
    candidates = [row for mask in masks for row in _build_candidates(view, prompts, mask, walls)]
    distinct: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda candidate: -candidate.score):
        if all(_compute_iou(candidate.mask, other.mask) < DUPLICATE_IOU for other in distinct):
            distinct.append(candidate)
    return distinct


def _build_candidates(
    view: ViewImage, prompts: Prompts, scored_mask: ScoredMask, walls: list[Wall]
) -> list[Candidate]:
    """Return the object of `scored_mask` and its rectangle, or nothing if the mask is empty.

    SAM's own score prefers a pane to its window. So a mask's score also rises with the step in
    depth and colour around it, which whole objects have.
    """
    mask = _isolate_object(view, scored_mask.mask, walls)
    if np.count_nonzero(mask) < MIN_PIXELS:
        return []
    region, rectangle = _build_regions(view, mask, walls)
    crop, rectangle_mask = _get_crop(mask, 0.25), np.zeros_like(mask)
    is_inside = rectangle.contains_points(view.positions[crop].reshape(-1, 3))
    rectangle_mask[crop] = is_inside.reshape(mask[crop].shape)
    is_near = ndimage.maximum_filter(mask[crop], 2 * RING_PIXELS + 1)
    is_ring = is_near & ~mask[crop] & ~np.isnan(view.depths[crop])
    channels = np.dstack([view.recess[crop], view.colours[::2, ::2][crop]])
    ring_mean = channels[is_ring].sum(axis=0) / max(int(is_ring.sum()), 1)
    step, *colour_step = (channels[mask[crop]].mean(axis=0) - ring_mean).tolist()
    contrast = MIN_CONTRAST + abs(step) + math.hypot(*colour_step)
    score = (
        math.sqrt(max(scored_mask.score, 0) * _measure_cohesion(scored_mask.mask, prompts))
        * contrast
    )
    score *= min(np.count_nonzero(mask) / SMALL_MASK_PIXELS, 1)
    is_rectangle = step > 0 and _compute_iou(mask, rectangle_mask) > MIN_RECTANGLE_FILL
    options = [(rectangle, rectangle_mask), (region, mask)][:: 1 if is_rectangle else -1]
    return [
        Candidate(volume, pixels, score * factor * _rate_agreement(view, pixels, prompts))
        for (volume, pixels), factor in zip(options, (1, ALTERNATIVE_FACTOR))
    ]


def _measure_cohesion(mask: np.ndarray, prompts: Prompts) -> float:
    """Return the fraction of `mask` that is connected to `prompts`, or 1 if none of it is."""
    parts, _ = ndimage.label(mask)
    is_prompted = np.isin(parts[mask], [parts[prompt.pixel_index] for prompt in prompts])
    return float(is_prompted.mean()) or 1.0


def _rate_agreement(view: ViewImage, mask: np.ndarray, prompts: Prompts) -> float:
    """Return `MISSED_PROMPT_FACTOR` to the power of the number of `prompts` that `mask` defies."""
    return MISSED_PROMPT_FACTOR ** sum(
        bool(mask[prompt.pixel_index]) != prompt.is_included
        for prompt in prompts
        if not np.isnan(view.depths[prompt.pixel_index])
    )


def _compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    """Return the intersection over union of two masks."""
    return float((first & second).sum() / max((first | second).sum(), 1))


def _get_crop(mask: np.ndarray, margin_fraction: float = 0.0) -> tuple[slice, ...]:
    """Return the box around `mask`, grown by `RING_PIXELS` and a fraction of its own size."""
    slices = []
    for axis in (1, 0):
        first, last = np.flatnonzero(mask.any(axis))[[0, -1]]
        margin = RING_PIXELS + int(margin_fraction * (last - first))
        slices.append(slice(max(first - margin, 0), last + margin + 1))
    return tuple(slices)


def _isolate_object(view: ViewImage, mask: np.ndarray, walls: list[Wall]) -> np.ndarray:
    """Return `mask` without its specks, and without what shows through or behind the object."""
    parts, _ = ndimage.label(mask)
    sizes = np.bincount(parts[mask], minlength=1)
    is_large = (sizes >= MIN_PART_FRACTION * sizes.max())[parts[mask]]
    mask = mask.copy()
    mask[mask] = is_large & ~np.isnan(view.depths[mask])
    if not mask.any():
        return mask
    xyz = view.get_positions(mask)
    depths = xyz @ find_facing_axes(walls, xyz, view.camera.forward)[2].astype(np.float32)
    sample = np.sort(depths[:: 1 + len(depths) // MAX_SAMPLE_PIXELS])
    # Quantiles ignore the stray points that would otherwise bridge a gap.
    quantiles = sample[np.linspace(0, len(sample) - 1, 200).astype(np.intp)]
    layers = np.split(quantiles, np.flatnonzero(np.diff(quantiles) > MAX_DEPTH_GAP) + 1)
    min_count = min(MIN_LAYER_FRACTION * len(quantiles), max(map(len, layers)))
    layer = next(layer for layer in layers if len(layer) >= min_count)
    # The ground that shows around a car continues its layer, so a thin tail is cut off too.
    first_quartile, third_quartile = np.percentile(layer, [25, 75])
    fence = third_quartile + max(1.5 * (third_quartile - first_quartile), MAX_DEPTH_GAP)
    mask[mask] = (depths > layer[0] - MIN_THICKNESS) & (
        depths < min(layer[-1] + MIN_THICKNESS, fence)
    )
    return mask


def _build_regions(view: ViewImage, mask: np.ndarray, walls: list[Wall]) -> tuple[Region, Prism]:
    """Return the volume behind the pixels of `mask`, and their wall-aligned rectangle."""
    xyz = view.get_positions(mask)
    axes = find_facing_axes(walls, xyz, view.camera.forward)
    local = axes @ xyz[:: 1 + len(xyz) // MAX_SAMPLE_PIXELS].T
    low, inner_low, inner_high, high = np.percentile(local, [0, 1, 99, 100], axis=1)
    thickness = max(MIN_THICKNESS, THICKNESS_SPACINGS * view.spacing)
    hull = Prism(axes, low - thickness, high + thickness)
    # The core stops short of the ground below the object, and of the wall behind it.
    core = Prism(axes, low, np.maximum(low, inner_high - np.array([1, 0, 1]) * thickness))
    # The filter reaches the edges of recessed glass, which its frame hides in the image.
    crop, max_depths = _get_crop(mask), np.full_like(view.depths, np.nan)
    depths = ndimage.maximum_filter(np.where(mask[crop], view.depths[crop], -np.inf), 5)
    max_depths[crop] = np.where(mask[crop], depths + thickness, np.nan)
    margin = np.array([view.spacing / 2, view.spacing / 2, RECTANGLE_DEPTH_MARGIN])
    rectangle = Prism(axes, inner_low - margin, inner_high + margin)
    return MaskRegion(view.camera, max_depths, hull, core), rectangle
