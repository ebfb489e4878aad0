"""Colour maps, their lookup tables, and legends."""

from dataclasses import dataclass

import numpy as np

COLOUR_MAP_SIZE = 256

ColourMap = tuple[str, ...]  # colours at even steps, from low to high

GREY_MAP: ColourMap = ("#38393C", "#FAFAFA")
# The maps below keep their order for viewers with colour blindness.
SEQUENTIAL_MAP: ColourMap = (
    "#46327E",
    "#365C8D",
    "#277F8E",
    "#1FA187",
    "#4AC16D",
    "#A0DA39",
    "#FDE725",
)
HEAT_MAP: ColourMap = ("#2F5D8C", "#7A4F9E", "#D6456C", "#FB8861", "#FCF4A3")
DIVERGING_MAP: ColourMap = (
    "#1B3F8B",
    "#3F8FD2",
    "#B5DCF0",
    "#EDEBE6",
    "#F8CE8F",
    "#E2803A",
    "#8F2D16",
)


@dataclass(frozen=True)
class Legend:
    """The key to a colouring: either named swatches, or a colour map with tick labels."""

    title: str
    swatches: tuple[tuple[str, str], ...] = ()  # (name, colour)
    colour_map: ColourMap = ()
    ticks: tuple[str, ...] = ()  # at even steps along the colour map
    note: str = ""


def parse_hex_colours(colours: list[str] | ColourMap) -> np.ndarray:
    """Convert N "#RRGGBB" strings to an (N, 3) uint8 array."""
    return np.array([list(bytes.fromhex(colour[1:])) for colour in colours], np.uint8)


def build_lookup_table(colour_map: ColourMap) -> np.ndarray:
    """Interpolate `colour_map` to a (`COLOUR_MAP_SIZE`, 3) uint8 table."""
    stop_positions = np.linspace(0, len(colour_map) - 1, COLOUR_MAP_SIZE)
    channels = [
        np.interp(stop_positions, range(len(colour_map)), channel)
        for channel in parse_hex_colours(colour_map).T
    ]
    return np.column_stack(channels).astype(np.uint8)


def compute_lookup_indices(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `values` between `low` and `high` to lookup table rows. Others are clamped; NaN is 0."""
    scaled = (values - low) * ((COLOUR_MAP_SIZE - 1) / ((high - low) or 1))
    return np.clip(np.nan_to_num(scaled), 0, COLOUR_MAP_SIZE - 1).astype(np.uint16)
