"""Arcaded shop-houses, as they line the old streets of Xiamen. Their fronts stand at y = 0."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np

from mpg.demo.classes import DemoClass
from mpg.demo.solids import VERTICAL_CYLINDER, Colour, Range, SolidsBuilder

PLASTER_COLOURS = [
    *[(226, 206, 168), (196, 120, 92), (214, 214, 206), (222, 178, 132)],
    *[(170, 188, 176), (176, 98, 78), (230, 196, 182), (188, 182, 164)],
]
STONE_COLOURS = [(236, 230, 216), (214, 208, 196), (240, 236, 230)]
PAINT_COLOURS = [(44, 84, 70), (236, 236, 230), (88, 56, 40), (52, 70, 96)]
SIGN_COLOURS = [
    (188, 36, 38),
    (26, 82, 150),
    (232, 176, 40),
    (24, 112, 82),
    (40, 40, 46),
    (220, 96, 30),
]
ROOF_TILE_COLOURS = [(168, 84, 56), (92, 96, 104), (70, 116, 92), (148, 72, 52)]
IRON_COLOUR, GLASS_COLOUR, LETTER_COLOUR = (58, 62, 66), (74, 98, 118), (248, 244, 228)
WALL_Y_RANGE = (0.0, 0.35)
ARCADE_DEPTH, ARCADE_HEIGHT, SHOP_HEIGHT = 1.5, 3.3, 4.5
GLASS_RETURN_RATE = 0.6

Option = TypeVar("Option")


def choose_random(rng: np.random.Generator, options: Sequence[Option]) -> Option:
    """Return one of `options`, drawn uniformly."""
    return options[int(rng.integers(len(options)))]


def make_centred_range(centre: float, width: float) -> Range:
    """Return the interval of that `width` around `centre`."""
    return centre - width / 2, centre + width / 2


class House:
    """Generates one house. Each has every class, so that the shortest street does too."""

    def __init__(
        self, builder: SolidsBuilder, rng: np.random.Generator, x: Range, plaster_colour: Colour
    ) -> None:
        self._add_solid, self._rng, self.x, self._plaster_colour = (
            builder.add_solid,
            rng,
            x,
            plaster_colour,
        )
        self._stone_colour = choose_random(rng, STONE_COLOURS)
        self._paint_colour = choose_random(rng, PAINT_COLOURS)
        self._storey_height = rng.uniform(3.0, 3.4)
        self._floor_heights = SHOP_HEIGHT + self._storey_height * np.arange(rng.integers(2, 4))
        self._edges = np.linspace(x[0] + 0.3, x[1] - 0.3, max(2, round((x[1] - x[0]) / 3)) + 1)
        self._bays = list(pairwise(self._edges))
        self._window_width = rng.uniform(1.1, 1.55)
        self._arched, self._stone_rails, self._pilasters = rng.random(3) < 0.5
        self.height = float(self._floor_heights[-1] + self._storey_height + 0.2)

    def build(self) -> None:
        """Add all of the house's solids to the builder."""
        self._add_arcade()
        self._add_sign_boards()
        middle = len(self._bays) // 2
        start, stop = choose_random(self._rng, [(0, None), (middle, middle + 1), (1, middle + 2)])
        balconies = [
            self._bays[start:stop],
            self._bays[:: max(1, len(self._bays) - 1)],
            self._bays[middle : middle + 1],
        ]
        for floor, bays in zip(self._floor_heights, balconies):
            for bay in self._bays:
                self._add_bay(bay, floor, has_door=bay in bays)
            if bays is balconies[0]:
                bays = [(bays[0][0], bays[-1][1])]
            for left, right in bays:
                self._add_balcony((left + 0.35, right - 0.35), floor)
        for x in ((self.x[0], self._edges[0]), (self._edges[-1], self.x[1])):
            self._add_solid(
                DemoClass.WALL, self._plaster_colour, x, WALL_Y_RANGE, (ARCADE_HEIGHT, self.height)
            )
        for edge in self._edges if self._pilasters else ():
            z = (SHOP_HEIGHT, self.height - 0.2)
            self._add_solid(
                DemoClass.COLUMN, self._stone_colour, make_centred_range(edge, 0.42), (-0.18, 0), z
            )
        self._add_eave()

    def _add_arcade(self) -> None:
        """Add the ground floor: columns, and shop windows set back behind them."""
        add_solid, stone, back = (
            self._add_solid,
            self._stone_colour,
            (ARCADE_DEPTH, ARCADE_DEPTH + 0.3),
        )
        add_solid(
            DemoClass.WALL, self._plaster_colour, self.x, (0, back[1]), (ARCADE_HEIGHT, SHOP_HEIGHT)
        )
        shaft = VERTICAL_CYLINDER if self._stone_rails else (0.0, 0.0, 0.0)
        for edge in self._edges:
            add_solid(
                DemoClass.COLUMN,
                stone,
                make_centred_range(edge, 0.48),
                (-0.06, 0.42),
                (0, ARCADE_HEIGHT),
                shaft,
            )
            for z in ((0, 0.6), (ARCADE_HEIGHT - 0.25, ARCADE_HEIGHT)):
                add_solid(DemoClass.COLUMN, stone, make_centred_range(edge, 0.6), (-0.12, 0.48), z)
        for bay in self._bays:
            opening = (bay[0] + 0.45, bay[1] - 0.45), (choose_random(self._rng, [0.2, 0.7]), 2.7)
            self._add_wall_with_window(
                (bay[0] - 0.3, bay[1] + 0.3), back, (0, ARCADE_HEIGHT), *opening
            )

    def _add_bay(self, x: Range, floor: float, *, has_door: bool) -> None:
        """Add one bay of an upper storey, with its window or balcony door, at height `floor`."""
        centre = sum(x) / 2
        window_x = make_centred_range(centre, self._window_width)
        sill, head = floor + (0.15 if has_door else 0.85), floor + 2.6
        top = self.height if floor == self._floor_heights[-1] else floor + self._storey_height
        self._add_wall_with_window(x, WALL_Y_RANGE, (floor, top), window_x, (sill, head))
        ledge = make_centred_range(centre, self._window_width + 0.3)
        if self._arched:
            self._add_arch(window_x, head)
        else:
            self._add_solid(
                DemoClass.WALL, self._stone_colour, ledge, (-0.06, 0), (head, head + 0.16)
            )
        if not has_door:
            self._add_solid(
                DemoClass.WINDOW, self._stone_colour, ledge, (-0.1, 0.1), (sill - 0.08, sill + 0.01)
            )
        if not has_door and self._rng.random() < 0.2:  # an air conditioner
            z = (floor + 0.1, floor + 0.65)
            self._add_solid(
                DemoClass.CLUTTER,
                (222, 224, 222),
                make_centred_range(centre, 0.8),
                (-0.36, -0.02),
                z,
            )

    def _add_wall_with_window(
        self, x: Range, y: Range, z: Range, window_x: Range, window_z: Range
    ) -> None:
        """Add a wall with a recessed, framed window that spans `window_x` and `window_z`."""
        for side in ((x[0], window_x[0]), (window_x[1], x[1])):
            self._add_solid(DemoClass.WALL, self._plaster_colour, side, y, z)
        for band in ((z[0], window_z[0]), (window_z[1], z[1])):
            self._add_solid(DemoClass.WALL, self._plaster_colour, window_x, y, band)
        frame, pane = (y[0] + 0.18, y[0] + 0.24), (y[0] + 0.24, y[0] + 0.26)
        glass = choose_random(
            self._rng, [GLASS_COLOUR, GLASS_COLOUR, (104, 132, 152), (56, 70, 82), (168, 164, 146)]
        )
        self._add_solid(
            DemoClass.WINDOW, glass, window_x, pane, window_z, return_rate=GLASS_RETURN_RATE
        )
        for bar in np.linspace(window_x[0] + 0.04, window_x[1] - 0.04, 3):
            self._add_solid(
                DemoClass.WINDOW, self._paint_colour, make_centred_range(bar, 0.09), frame, window_z
            )
        for bar in (window_z[0] + 0.04, window_z[1] - 0.6, window_z[1] - 0.04):
            self._add_solid(
                DemoClass.WINDOW, self._paint_colour, window_x, frame, make_centred_range(bar, 0.09)
            )

    def _add_arch(self, x: Range, head: float) -> None:
        """Round the top of an opening by filling its corners with thin slices of wall."""
        radius, centre = (x[1] - x[0]) / 2, sum(x) / 2
        edges = centre + radius * np.cos(np.linspace(np.pi, 0, 13))
        for left, right in pairwise(edges):
            drop = radius - np.sqrt(radius**2 - ((left + right) / 2 - centre) ** 2)
            self._add_solid(
                DemoClass.WALL,
                self._plaster_colour,
                (left, right),
                (0, 0.17),
                (head - drop * 0.8, head),
            )

    def _add_balcony(self, x: Range, floor: float) -> None:
        """Add a balcony and its balustrade across `x`, at height `floor`."""
        add_solid, front, deck = self._add_solid, -self._rng.uniform(0.9, 1.1), floor + 0.15
        add_solid(DemoClass.BALCONY, self._stone_colour, x, (front, 0), (floor - 0.12, deck))
        add_solid(
            DemoClass.BALCONY,
            self._stone_colour,
            (x[0] + 0.1, x[1] - 0.1),
            (-0.6, 0),
            (floor - 0.24, floor),
        )
        colour, width, gap = (
            (self._stone_colour, 0.11, 0.26) if self._stone_rails else (IRON_COLOUR, 0.05, 0.17)
        )
        left, right, rail_y, top = x[0] + 0.08, x[1] - 0.08, front + 0.08, deck + 0.95
        posts = [
            (post_x, rail_y) for post_x in np.linspace(left, right, round((right - left) / gap) + 1)
        ]
        posts += [(side, y) for side in (left, right) for y in np.arange(rail_y + gap, 0, gap)]
        for post_x, y in posts:
            add_solid(
                DemoClass.BALUSTRADE,
                colour,
                make_centred_range(post_x, width),
                make_centred_range(y, width),
                (deck, top),
                VERTICAL_CYLINDER,
            )
        rail, rail_width = make_centred_range(top, width), width + 0.04
        add_solid(DemoClass.BALUSTRADE, colour, x, make_centred_range(rail_y, rail_width), rail)
        for side in (left, right):
            add_solid(
                DemoClass.BALUSTRADE,
                colour,
                make_centred_range(side, rail_width),
                (rail_y, 0),
                rail,
            )

    def _add_eave(self) -> None:
        """Add the cornice and the overhanging rows of roof tiles."""
        tile_colour, overhang = (
            choose_random(self._rng, ROOF_TILE_COLOURS),
            self._rng.uniform(0.7, 1.0),
        )
        self._add_solid(
            DemoClass.EAVE, self._stone_colour, self.x, (-0.25, 0), (self.height - 0.2, self.height)
        )
        for course, y in enumerate(np.arange(-overhang, 0.5, 0.2)):
            z = self.height + course * 0.1
            self._add_solid(DemoClass.EAVE, tile_colour, self.x, (y, y + 0.4), (z, z + 0.14))

    def _add_sign_boards(self) -> None:
        """Add two lettered signs above the arcade and, at random, a projecting sign."""
        board = DemoClass.ADVERTISING_BOARD
        split_x = self._rng.choice(self._edges[1:-1])
        for left, right in ((self._edges[0], split_x), (split_x, self._edges[-1])):
            x, z = (left + 0.3, right - 0.3), (3.38, 4.16)
            self._add_solid(board, choose_random(self._rng, SIGN_COLOURS), x, (-0.24, 0), z)
            letter_count = min(6, int((x[1] - x[0]) / 0.7))
            for centre_x in sum(x) / 2 + (np.arange(letter_count) - (letter_count - 1) / 2) * 0.66:
                for stroke_width, stroke_height in self._generate_glyph(centre_x, sum(z) / 2):
                    self._add_solid(
                        board, LETTER_COLOUR, stroke_width, (-0.25, -0.24), stroke_height
                    )
        if self._rng.random() < 0.7:  # a projecting sign, perpendicular to the wall
            centre_x, top = self.x[0] + 0.3, SHOP_HEIGHT + 3.4
            self._add_solid(
                board,
                choose_random(self._rng, SIGN_COLOURS),
                make_centred_range(centre_x, 0.16),
                (-1.1, -0.2),
                (top - 3, top),
            )
            for height in np.arange(top - 0.5, top - 2.8, -0.66):
                for stroke_width, stroke_height in self._generate_glyph(-0.65, height):
                    self._add_solid(
                        board,
                        LETTER_COLOUR,
                        make_centred_range(centre_x, 0.18),
                        stroke_width,
                        stroke_height,
                    )

    def _generate_glyph(self, horizontal: float, vertical: float) -> list[tuple[Range, Range]]:
        """Return the horizontal and vertical ranges of the four strokes of a random character."""
        first, second = self._rng.permuted([[-0.19, 0, 0.19]] * 2, axis=1)[:, :2]
        return [
            *(
                (make_centred_range(horizontal, 0.46), make_centred_range(vertical + shift, 0.08))
                for shift in first
            ),
            *(
                (make_centred_range(horizontal + shift, 0.08), make_centred_range(vertical, 0.46))
                for shift in second
            ),
        ]
