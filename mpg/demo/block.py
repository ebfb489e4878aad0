"""One block of the street: a row of houses, the pavement, the road and what stands on them."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mpg.demo.classes import DemoClass
from mpg.demo.houses import (
    GLASS_COLOUR,
    GLASS_RETURN_RATE,
    IRON_COLOUR,
    PLASTER_COLOURS,
    House,
    choose_random,
    make_centred_range,
)
from mpg.demo.solids import ELLIPSOID, HORIZONTAL_CYLINDER, VERTICAL_CYLINDER, Solids, SolidsBuilder

HOUSE_WIDTH = 9.6
KERB_Y, ROAD_EDGE_Y = -3.2, -8.5
CAR_COLOURS = [(206, 208, 212), (160, 34, 36), (40, 66, 112), (232, 232, 228), (60, 62, 66)]
LEAF_COLOURS = [(74, 116, 52), (92, 132, 58), (62, 102, 56)]
CLUTTER = DemoClass.CLUTTER


@dataclass(frozen=True)
class StreetBlock:
    """Holds the solids of one block, which is `length` metres long."""

    solids: Solids
    length: float
    party_wall_positions: np.ndarray  # x of the walls between houses
    house_heights: np.ndarray  # metres


def build_block(length: float, rng: np.random.Generator) -> StreetBlock:
    """Generate a random block of houses and street objects, `length` metres long."""
    builder = SolidsBuilder()
    widths = rng.uniform(0.75, 1.25, max(1, round(length / HOUSE_WIDTH)))
    edges = np.append(0, widths.cumsum() * length / widths.sum())
    plaster_colours = [PLASTER_COLOURS[index] for index in rng.permutation(len(PLASTER_COLOURS))]
    houses = [
        House(builder, rng, x, plaster_colour)
        for x, plaster_colour in zip(pairwise(edges), plaster_colours)
    ]
    _add_ground(builder, length)
    for index, house in enumerate(houses):
        house.build()
        left, right = house.x
        _add_lamp(builder, left + 1.0)
        if index % 2 == 0:
            _add_car(builder, rng, rng.uniform(left + 2.4, right - 2.4))
        else:
            _add_tree(builder, rng, right - rng.uniform(0.8, 2))
        if rng.random() < 0.6:
            _add_planter(builder, rng, rng.uniform(left + 2, right - 2))
    heights = np.array([house.height for house in houses])
    return StreetBlock(builder.build(), length, edges[1:-1], heights)


def _add_ground(builder: SolidsBuilder, length: float) -> None:
    """Add the road, its markings, the kerb and the pavement."""
    x = (0.0, length)
    builder.add_solid(DemoClass.GROUND, (98, 100, 106), x, (ROAD_EDGE_Y, KERB_Y), (-0.2, 0))
    builder.add_solid(DemoClass.GROUND, (200, 198, 192), x, (KERB_Y, KERB_Y + 0.2), (-0.2, 0.15))
    builder.add_solid(DemoClass.GROUND, (176, 166, 154), x, (KERB_Y + 0.2, 1.8), (-0.2, 0.14))
    for start in np.arange(1, length - 2, 4.0):
        builder.add_solid(
            DemoClass.GROUND, (232, 232, 224), (start, start + 2), (-7.1, -6.94), (0, 0.002)
        )


def _add_lamp(builder: SolidsBuilder, x: float) -> None:
    """Add a street lamp at position `x` along the street."""
    y = KERB_Y + 0.5
    builder.add_solid(
        CLUTTER,
        IRON_COLOUR,
        make_centred_range(x, 0.2),
        make_centred_range(y, 0.2),
        (0, 0.9),
        VERTICAL_CYLINDER,
    )
    builder.add_solid(
        CLUTTER,
        IRON_COLOUR,
        make_centred_range(x, 0.11),
        make_centred_range(y, 0.11),
        (0.9, 3.9),
        VERTICAL_CYLINDER,
    )
    builder.add_solid(
        CLUTTER,
        (244, 240, 220),
        make_centred_range(x, 0.42),
        make_centred_range(y, 0.42),
        (3.85, 4.3),
        ELLIPSOID,
    )


def _add_tree(builder: SolidsBuilder, rng: np.random.Generator, x: float) -> None:
    """Add a tree with a random crown at position `x` along the street."""
    y = KERB_Y + 0.6
    builder.add_solid(
        CLUTTER,
        (96, 74, 54),
        make_centred_range(x, 0.24),
        make_centred_range(y, 0.24),
        (0, 3.6),
        VERTICAL_CYLINDER,
    )
    for offset in rng.normal(0, [0.55, 0.3, 0.5], (9, 3)):
        size = rng.uniform(1.1, 1.7)
        x_range, y_range, z_range = (
            make_centred_range(centre, size) for centre in offset + np.array([x, y, 4.0])
        )
        builder.add_solid(
            CLUTTER,
            choose_random(rng, LEAF_COLOURS),
            x_range,
            y_range,
            z_range,
            ELLIPSOID,
            penetration_depth=0.3,
        )


def _add_planter(builder: SolidsBuilder, rng: np.random.Generator, x: float) -> None:
    """Add a potted shrub at position `x` along the street."""
    builder.add_solid(
        CLUTTER,
        (150, 92, 66),
        make_centred_range(x, 0.6),
        make_centred_range(-0.9, 0.6),
        (0, 0.6),
        VERTICAL_CYLINDER,
    )
    leaf_colour = choose_random(rng, LEAF_COLOURS)
    builder.add_solid(
        CLUTTER,
        leaf_colour,
        make_centred_range(x, 0.9),
        make_centred_range(-0.9, 0.9),
        (0.5, 1.5),
        ELLIPSOID,
        penetration_depth=0.12,
    )


def _add_car(builder: SolidsBuilder, rng: np.random.Generator, x: float) -> None:
    """Add a parked car of a random colour, centred on `x`."""
    paint_colour, y = choose_random(rng, CAR_COLOURS), KERB_Y - 1.1
    builder.add_solid(
        CLUTTER,
        paint_colour,
        make_centred_range(x, 4.2),
        make_centred_range(y, 1.76),
        (0.22, 0.95),
        (0.85, 0.5, 0.6),
    )
    cabin = make_centred_range(x - 0.2, 2.9), make_centred_range(y, 1.56)
    builder.add_solid(
        CLUTTER,
        GLASS_COLOUR,
        *cabin,
        (0.4, 1.42),
        (0.95, 0.45, 0.75),
        return_rate=GLASS_RETURN_RATE,
    )
    builder.add_solid(
        CLUTTER,
        paint_colour,
        make_centred_range(x - 0.2, 1.9),
        make_centred_range(y, 1.5),
        (1.36, 1.46),
        (0.8, 0.6, 0.4),
    )
    for axle in (x - 1.3, x + 1.3):
        builder.add_solid(
            CLUTTER,
            (34, 34, 36),
            make_centred_range(axle, 0.66),
            make_centred_range(y, 1.82),
            (0, 0.66),
            HORIZONTAL_CYLINDER,
        )
        builder.add_solid(
            CLUTTER,
            (190, 192, 196),
            make_centred_range(axle, 0.36),
            make_centred_range(y, 1.84),
            (0.15, 0.51),
            HORIZONTAL_CYLINDER,
        )
