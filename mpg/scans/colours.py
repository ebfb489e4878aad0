"""Colour depth inference, and the decoding of packed and spherical-harmonic colours."""

from collections.abc import Sequence

import numpy as np

from mpg.scans.header import COLOUR_ROLES, Chunk, FieldArrays, find_field

PACKED_COLOUR_ROLES = ("rgb", "rgba")
HARMONIC_COLOUR_ROLES = ("f_dc_0", "f_dc_1", "f_dc_2")
HARMONIC_BASIS = 0.5 / np.sqrt(np.pi)  # the spherical harmonic of degree 0
# Interpolation and exposure correction push some values past full brightness.
MAX_OVERSHOOT_RATIO = 2
MIDDLE_GREY = 0.42


def estimate_gamma(rgb: np.ndarray) -> float:
    """Return the exponent, from 0.6 to 1, that brightens (N, 3) uint8 colours if underexposed."""
    median = np.clip(np.median(rgb.mean(axis=1)) / 255, 0.01, 0.99)
    return float(np.clip(np.log(MIDDLE_GREY) / np.log(median), 0.6, 1))


def infer_colour_scale(dtype: np.dtype, colour_maximum: float) -> int:
    """Return the value of full brightness (1, 255 or 65535) for colours of `dtype`.

    `colour_maximum` is the result of `ScanStatistics.estimate_colour_maximum`.
    """
    if dtype.kind == "f" and colour_maximum <= MAX_OVERSHOOT_RATIO:
        return 1
    return 255 if colour_maximum <= 255 * MAX_OVERSHOOT_RATIO else 65535


def to_uint8_colours(colours: np.ndarray, colour_maximum: float) -> np.ndarray:
    """Convert `colours` to uint8, clipping the values that are out of range."""
    scale = infer_colour_scale(colours.dtype, colour_maximum)
    colours = np.nan_to_num(colours).clip(0, scale)
    if scale != 255:
        colours = np.rint(colours * 255) if scale == 1 else colours // np.uint16(256)
    return colours.astype(np.uint8)


def find_encoded_colour_fields(dtype: np.dtype) -> tuple[str, ...]:
    """Return the fields of `dtype` that encode its colour, or () if it has plain channels."""
    scalars = [name for name in dtype.names or () if not dtype[name].hasobject]
    if set(COLOUR_ROLES) & set(scalars) or all(find_field(scalars, role) for role in COLOUR_ROLES):
        return ()
    for role in PACKED_COLOUR_ROLES:
        if (name := find_field(scalars, role)) and dtype[name].itemsize >= 4:
            return (name,)
    coefficients = tuple(
        filter(None, (find_field(scalars, role) for role in HARMONIC_COLOUR_ROLES))
    )
    return coefficients if len(coefficients) == len(COLOUR_ROLES) else ()


def decode_colours(chunk: Chunk, encoded_fields: Sequence[str]) -> FieldArrays:
    """Return uint8 red, green and blue for the result of `find_encoded_colour_fields`."""
    columns = [chunk[name] for name in encoded_fields]
    if len(columns) == 1:
        packed = _read_packed_bits(columns[0])
        channels = [(packed >> shift).astype(np.uint8) for shift in (16, 8, 0)]
    else:
        channels = [
            to_uint8_colours(0.5 + HARMONIC_BASIS * column, colour_maximum=1) for column in columns
        ]
    return dict(zip(COLOUR_ROLES, channels))


@np.errstate(invalid="ignore", over="ignore")  # an opaque colour may be a signalling NaN
def _read_packed_bits(values: np.ndarray) -> np.ndarray:
    """Return 0xAARRGGBB as uint32. A float holds it either as its value or as its bit pattern.

    With an alpha of 0 or 255 the bit pattern is never a positive integer, which tells them apart.
    """
    if values.dtype.kind != "f":
        return values.astype(np.uint32)
    is_integer = (values >= 1) & (values < 2**32) & (values == np.floor(values))
    return np.where(is_integer, values.astype(np.uint32), values.astype(np.float32).view(np.uint32))
