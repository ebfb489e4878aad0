"""Polygons that follow the outer borders of a pixel mask."""

import numpy as np
from contourpy import FillType, contour_generator


def trace_outlines(mask: np.ndarray, tolerance: float) -> list[np.ndarray]:
    """Return the (K, 2) columns and rows of each region's outline, within `tolerance` pixels.

    The top left corner of the mask is (0, 0). Holes are ignored.
    """
    generator = contour_generator(z=np.pad(mask, 1), fill_type=FillType.OuterOffset)
    rings = (
        vertices[: offsets[1] - 1] - 0.5 for vertices, offsets in zip(*generator.filled(0.5, 1.5))
    )
    outlines = (simplify_ring(ring, tolerance) for ring in rings)
    return [outline for outline in outlines if len(outline) >= 3]


def simplify_ring(ring: np.ndarray, tolerance: float) -> np.ndarray:
    """Return the vertices of the closed (N, 2) `ring` that Douglas-Peucker's algorithm keeps."""
    first = np.square(ring - ring.mean(axis=0)).sum(axis=1).argmax()  # certainly a corner
    path = np.vstack([ring[first:], ring[: first + 1]])
    opposite = int(np.square(path - path[0]).sum(axis=1).argmax())
    kept, spans = [0, opposite], [(0, opposite), (opposite, len(ring))]
    while spans:
        start, stop = spans.pop()
        (dx, dy), offsets = path[stop] - path[start], path[start : stop + 1] - path[start]
        areas = np.abs(offsets @ (-dy, dx))
        if areas.max() > tolerance * np.hypot(dx, dy):
            kept.append(middle := start + int(areas.argmax()))
            spans += [(start, middle), (middle, stop)]
    return path[sorted(kept)]
