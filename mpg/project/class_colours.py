"""Default class colours: conventional for the class's name, and distinct from those in use.

None is grey, which the window uses for points that an overlay leaves out.
"""

import colorsys
import re
from collections.abc import Collection, Iterable
from itertools import product

import numpy as np

MIN_COLOUR_DISTANCE = 0.115  # in Oklab, between two classes that must not be confused

# Okabe and Ito's colours, then Paul Tol's: both stay distinct with colour blindness.
COLOUR_BLIND_PALETTE = (
    *("#E69F00", "#56B4E9", "#009E73", "#F0E442", "#0072B2", "#D55E00", "#CC79A7"),
    *("#882255", "#332288", "#999933", "#AA4499", "#44BB99", "#FFAABB", "#117733"),
)
# For a name without a convention. Green and brown are left for vegetation and ground.
_GENERIC_COLOURS = (
    *("#E69F00", "#56B4E9", "#CC79A7", "#F0E442", "#0072B2", "#D55E00", "#6F4CC9"),
    *("#882255", "#5FF2DC", "#E040FB", "#FFC9DE"),
)
# By a pattern that matches whole words of the name. The first match wins: "window sill" is trim.
_CONVENTIONAL_COLOURS = {
    "vegetation|tree|bush|shrub|hedge|plant|grass|foliage|lawn": ("#2E9E44", "#9BD84A", "#14602E"),
    "sill|lintel|frame|cornice|mou?lding|eave|trim|deco|ornament": ("#F0E442", "#FFC9DE"),
    "stair|step|stoop": ("#6F4CC9", "#B79CFF"),
    "window|glass|glazing": ("#56B4E9", "#5FF2DC"),
    "door|gate": ("#D9342B", "#882255"),
    "roof": ("#A81F2D", "#D9342B"),
    "ground|terrain|floor|soil|road|street|pavement|sidewalk": ("#8C6239", "#D9C29A", "#54402B"),
    "wall|fa[cç]ade|building": ("#E69F00", "#FFE0A3"),
    "water|river|lake": ("#0072B2", "#56B4E9"),
}
_ALL_COLOURS = tuple(  # More than a scheme has classes.
    "#" + bytes(round(255 * channel) for channel in colorsys.hsv_to_rgb(*hsv)).hex().upper()
    for hsv in product(np.arange(36) / 36, (0.45, 0.7, 0.95), (0.6, 0.8, 1))
)
_LINEAR_RGB_TO_LMS = np.array(
    [[0.41222, 0.53633, 0.05145], [0.21190, 0.68070, 0.10740], [0.08830, 0.28172, 0.62998]]
)
_LMS_TO_OKLAB = np.array(
    [[0.21045, 0.79362, -0.00407], [1.97800, -2.42859, 0.45059], [0.02590, 0.78277, -0.80868]]
)


def choose_class_colour(name: str, used_colours: Collection[str]) -> str:
    """Return the "#RRGGBB" colour for a new class called `name`.

    It is the first preferred colour that is distinct from `used_colours`, or else the most distinct
    of all colours.
    """
    words = name.casefold().replace("_", " ")
    conventional_colours: tuple[str, ...] = ()
    for pattern, colours in _CONVENTIONAL_COLOURS.items():
        if re.search(rf"\b({pattern})(e?s)?\b", words):
            conventional_colours = colours
            break
    for colour in (*conventional_colours, *_GENERIC_COLOURS):
        if compute_min_distances([colour], used_colours)[0] >= MIN_COLOUR_DISTANCE:
            return colour
    return _ALL_COLOURS[compute_min_distances(_ALL_COLOURS, used_colours).argmax()]


def compute_min_distances(colours: Iterable[str], other_colours: Iterable[str]) -> np.ndarray:
    """Return the (N,) Oklab distance from each of `colours` to the nearest of `other_colours`."""
    differences = _convert_to_oklab(colours)[:, None] - _convert_to_oklab(other_colours)
    return np.linalg.norm(differences, axis=2).min(axis=1, initial=np.inf)


def _convert_to_oklab(colours: Iterable[str]) -> np.ndarray:
    """Return N "#RRGGBB" `colours` as (N, 3) Oklab, where distance is perceived difference."""
    rgb_bytes = bytes.fromhex("".join(colour[1:] for colour in colours))
    linear_rgb = (np.frombuffer(rgb_bytes, np.uint8).reshape(-1, 3) / 255) ** 2.2
    return np.cbrt(linear_rgb @ _LINEAR_RGB_TO_LMS.T) @ _LMS_TO_OKLAB.T
