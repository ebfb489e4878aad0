"""Preserving the points that a source scan classifies as noise."""

from collections.abc import Collection

import numpy as np

from mpg.project import Origin, Scheme
from mpg.scans.header import CLASS_FIELD, Chunk, ScanHeader, normalise_field_name

NOISE_CLASS_NAMES = {7: "low noise", 18: "high noise"}  # by ASPRS code


def get_preserved_codes(
    header: ScanHeader, scheme: Scheme, export_codes: Collection[int]
) -> list[int]:
    """Return the noise codes that a copy takes from its source: those that no class uses.

    Outside LAS, only a field with LAS's name for it holds ASPRS codes, and only where they are
    not the codes of `scheme`. A field such as "label" follows its data set's own numbering.
    """
    used_codes = set(export_codes)
    if not header.is_las:
        if normalise_field_name(header.find_field(CLASS_FIELD) or "") != CLASS_FIELD:
            return []
        used_codes |= {label_class.code for label_class in scheme}
    return [code for code in NOISE_CLASS_NAMES if code not in used_codes]


def read_noise_codes(header: ScanHeader, chunk: Chunk, codes: Collection[int]) -> np.ndarray:
    """Return the (N,) uint8 source code of each point that has one of `codes`, and 0 elsewhere."""
    source_codes = header.get_column(chunk, CLASS_FIELD)
    return np.where(np.isin(source_codes, list(codes)), source_codes, 0).astype(np.uint8)


def get_preserved_mask(noise_codes: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Return which points stay noise: all but those whose code was imported as another class."""
    return (noise_codes != 0) & ~np.isin(origin, (Origin.IMPORTED, Origin.PROTECTED))
