"""Boxes, cylinders and ellipsoids, and rays cast at them."""

from dataclasses import dataclass, field

import numpy as np

from mpg.compiled import compiled
from mpg.demo.classes import DemoClass

Range = tuple[float, float]
Colour = tuple[int, int, int]
Vector = tuple[float, float, float]

# A solid is a box intersected with an ellipsoid, which touches its sides along each axis marked 1.
BOX = (0.0, 0.0, 0.0)
VERTICAL_CYLINDER = (1.0, 1.0, 0.0)
HORIZONTAL_CYLINDER = (1.0, 0.0, 1.0)
ELLIPSOID = (1.0, 1.0, 1.0)
SOLID_DTYPE = np.dtype([
    ("low", "f8", 3), ("high", "f8", 3), ("curve", "f8", 3),
    ("depth", "f8"),  # the mean penetration depth of a ray, as in foliage
    ("return_rate", "f8"),  # the fraction of rays that return
    ("colour", "f4", 3), ("class_code", "u1"),
], align=True)  # fmt: skip


@dataclass
class SolidsBuilder:
    """Collects solids, in metres: x runs along the street, y into the houses, and z up."""

    _rows: list[tuple] = field(default_factory=list)

    def add_solid(
        self,
        demo_class: DemoClass,
        colour: Colour,
        x: Range,
        y: Range,
        z: Range,
        curve: Vector = BOX,
        *,
        penetration_depth: float = 0.0,
        return_rate: float = 1.0,
    ) -> None:
        """Add a solid that spans the ranges `x`, `y` and `z`, with the shape `curve`."""
        low, high = zip(x, y, z)
        self._rows.append((low, high, curve, penetration_depth, return_rate, colour, demo_class))

    def build(self) -> "Solids":
        """Return the collected solids, indexed for ray casting."""
        return Solids(np.array(self._rows, SOLID_DTYPE))


class Solids:
    """Stores solids in a bounding volume hierarchy, depth first so that a miss skips a subtree."""

    def __init__(self, table: np.ndarray) -> None:
        self.table = table
        nodes = self._build_hierarchy(np.arange(len(table)))
        self._bounds = np.array([node[0] for node in nodes])
        self._links = np.array([node[1:] for node in nodes])

    def cast_rays(
        self, origins: np.ndarray, directions: np.ndarray, depth_factors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the index (or -1), distance and normal of the first solid that each ray hits.

        `depth_factors` (N,) multiplies each solid's penetration depth.
        """
        return _cast_rays(self.table, self._bounds, self._links, origins, directions, depth_factors)

    def _build_hierarchy(self, members: np.ndarray) -> list[tuple[np.ndarray, int, int]]:
        """Return nodes of (bounds, subtree size, solid or -1), by the surface area heuristic."""
        low, high = self.table["low"][members], self.table["high"][members]
        bounds = np.concatenate([low.min(axis=0), high.max(axis=0)])
        if len(members) == 1:
            return [(bounds, 1, members[0])]
        orders = np.argsort(low + high, axis=0, kind="stable")
        low, high = low[orders], high[orders]  # (members, split axis, 3)
        costs = (
            _compute_prefix_costs(low, high)[:-1]
            + _compute_prefix_costs(low[::-1], high[::-1])[-2::-1]
        )
        split, axis = np.unravel_index(costs.argmin(), costs.shape)
        halves = np.split(members[orders[:, axis]], [split + 1])
        descendants = [node for half in halves for node in self._build_hierarchy(half)]
        return [(bounds, len(descendants) + 1, -1), *descendants]


def _compute_prefix_costs(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return, for each n, half the surface area of the box around the first n solids, times n."""
    size = np.maximum.accumulate(high) - np.minimum.accumulate(low)
    return (size * size[..., [1, 2, 0]]).sum(axis=-1) * np.arange(1, len(size) + 1)[:, None]


@compiled(fastmath=True)
def _cast_rays(
    table: np.ndarray,
    bounds: np.ndarray,
    links: np.ndarray,
    origins: np.ndarray,
    directions: np.ndarray,
    depth_factors: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Traverse the hierarchy for each ray, as `Solids.cast_rays` describes."""
    hits = np.empty(len(origins), np.int64)
    distances = np.empty(len(origins))
    normals = np.zeros((len(origins), 3))
    for ray in range(len(origins)):
        origin = (origins[ray, 0], origins[ray, 1], origins[ray, 2])
        direction = (directions[ray, 0], directions[ray, 1], directions[ray, 2])
        inverse_direction = (1 / direction[0], 1 / direction[1], 1 / direction[2])
        hit, nearest, node = -1, 1e9, 0
        while node < len(links):
            t_min, t_max = 0.0, nearest
            for axis in range(3):
                first = (bounds[node, axis] - origin[axis]) * inverse_direction[axis]
                second = (bounds[node, axis + 3] - origin[axis]) * inverse_direction[axis]
                t_min, t_max = max(t_min, min(first, second)), min(t_max, max(first, second))
            if t_min >= t_max:
                node += links[node, 0]
                continue
            if links[node, 1] >= 0:
                solid = table[links[node, 1]]
                t_min, t_max = _intersect_ellipsoid(solid, origin, direction, t_min, t_max)
                t_min += solid.depth * depth_factors[ray]
                if t_min < t_max:
                    hit, nearest = links[node, 1], t_min
            node += 1
        hits[ray], distances[ray] = hit, nearest
        if hit >= 0:
            normals[ray, 0], normals[ray, 1], normals[ray, 2] = _compute_normal(
                table[hit], origin, direction, nearest
            )
    return hits, distances, normals


@compiled(fastmath=True)
def _intersect_ellipsoid(
    solid: np.record, origin: Vector, direction: Vector, t_min: float, t_max: float
) -> Range:
    """Return the part of the ray interval from `t_min` to `t_max` inside the solid's ellipsoid."""
    a, b, c = 0.0, 0.0, -1.0
    for axis in range(3):
        scale = 2 * solid.curve[axis] / (solid.high[axis] - solid.low[axis])
        start = (origin[axis] - (solid.low[axis] + solid.high[axis]) / 2) * scale
        a, b, c = (
            a + (direction[axis] * scale) ** 2,
            b + start * direction[axis] * scale,
            c + start**2,
        )
    if a == 0:
        return t_min, t_max
    root = np.sqrt(max(b * b - a * c, 0.0))
    return max(t_min, (-b - root) / a), min(t_max, (-b + root) / a)


@compiled(fastmath=True)
def _compute_normal(solid: np.record, origin: Vector, direction: Vector, distance: float) -> Vector:
    """Return the solid's unit normal at `distance` along the ray."""
    x = y = z = 0.0
    for axis in range(3):
        half = (solid.high[axis] - solid.low[axis]) / 2
        offset = (origin[axis] + direction[axis] * distance - solid.low[axis]) / half - 1
        is_on_face = abs(offset) > 1 - 1e-6
        x, y, z = y, z, offset * (1e6 if is_on_face else solid.curve[axis] ** 2 / half)
    length = np.sqrt(x * x + y * y + z * z) + 1e-12
    return x / length, y / length, z / length
