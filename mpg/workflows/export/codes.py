"""The class codes that exported files store, and the legend that explains them."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from mpg.errors import TableError
from mpg.project import NO_CLASS, Scheme
from mpg.project.classes import FIRST_USER_CODE
from mpg.tables import ClassRow, read_classes
from mpg.workflows.export.noise import (
    NOISE_CLASS_NAMES,
)
from mpg.workflows.export.output_paths import (
    LEGEND_FILE_NAME,
)

# For points without a class. LAS calls 0 and 1 unclassified, and old formats end at 31.
UNCLASSIFIED_CODE_CANDIDATES = sorted(
    (0, 1, *range(31, 1, -1), *range(255, 31, -1)), key=lambda code: code in NOISE_CLASS_NAMES
)


def find_conflicting_legend(output_directory: Path, legend: list[ClassRow]) -> list[Path]:
    """Return the directory's legend file in a list, if it exists and differs from `legend`."""
    path = output_directory / LEGEND_FILE_NAME
    return [path] if os.path.lexists(path) and read_legend(output_directory) != legend else []


def read_legend(output_directory: Path) -> list[ClassRow]:
    """Return the rows of the directory's legend file, or none if it is missing or invalid."""
    with suppress(TableError):
        return read_classes(output_directory / LEGEND_FILE_NAME)
    return []


def get_export_codes(scheme: Scheme, suffix: str, *, native: bool) -> dict[int, int]:
    """Return the code that a file with `suffix` stores for each class id, `NO_CLASS` included.

    With `native`, a scheme's codes are not offset into the user-defined range of LAS.
    """
    codes = {label_class.id: label_class.code for label_class in scheme}
    if scheme.needs_las_offset and suffix.lower() != ".ply" and not native:
        codes = _offset_reserved_codes(codes)
    return codes | {
        NO_CLASS: next(code for code in UNCLASSIFIED_CODE_CANDIDATES if code not in codes.values())
    }


def build_code_table(codes: Mapping[int, int]) -> np.ndarray:
    """Convert `codes` to a uint8 lookup table that is indexed by class id."""
    table = np.zeros(max(codes) + 1, np.uint8)
    table[list(codes)] = list(codes.values())
    return table


def _offset_reserved_codes(codes: dict[int, int]) -> dict[int, int]:
    """Add 64 to each code that ASPRS reserves, or take the next free one if a class has that."""
    new_codes = {class_id: code for class_id, code in codes.items() if code >= FIRST_USER_CODE}
    for class_id, code in codes.items():
        if class_id not in new_codes:
            candidates = (*range(code + FIRST_USER_CODE, 256), *range(256))
            new_codes[class_id] = next(
                candidate for candidate in candidates if candidate not in new_codes.values()
            )
    return new_codes
