"""Predefined class lists, and the merging of a class list into a scheme."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files

from mpg.project.classes import FIRST_USER_CODE, Scheme
from mpg.tables import ClassRow


@dataclass(frozen=True)
class Preset:
    """A predefined list of classes."""

    name: str
    description: str
    needs_las_offset: bool  # its codes would read as ground or noise in LAS
    classes: tuple[ClassRow, ...]

    def apply_to(self, scheme: Scheme) -> Scheme:
        """Return `scheme` with this preset's classes added."""
        if scheme.needs_las_offset and not self.needs_las_offset:
            scheme = _store_code_offset(scheme)
        return replace(add_class_rows(scheme, self.classes), needs_las_offset=self.needs_las_offset)


def _store_code_offset(scheme: Scheme) -> Scheme:
    """Return `scheme` with the offset that exports add to LAS-reserved codes made permanent."""
    for label_class in scheme.classes:
        if label_class.code < FIRST_USER_CODE:
            offset_code = label_class.code + FIRST_USER_CODE
            code = (
                scheme.find_free_code(label_class.name) if scheme.find(offset_code) else offset_code
            )
            scheme = scheme.changing(label_class.id, code=code)
    return scheme


def load_presets() -> list[Preset]:
    """Return the presets that ship with the application."""
    document = tomllib.loads(files("mpg_resources").joinpath("presets.toml").read_text("utf-8"))
    return [
        Preset(
            preset["name"],
            preset["about"],
            preset["facade"],
            tuple(ClassRow(name, code, *colour) for code, name, *colour in preset["classes"]),
        )
        for preset in document["preset"]
    ]


def add_class_rows(scheme: Scheme, rows: Sequence[ClassRow]) -> Scheme:
    """Return `scheme` with every class in `rows`, using the listed codes and colours.

    A class of the same name keeps its labels. Another that has a listed code gets a free one.
    """
    listed_codes = {row.code for row in rows}
    for row in rows:
        existing = scheme.find(row.name)
        code_owner = None if row.code is None else scheme.find(row.code)
        if code_owner and code_owner != existing:
            scheme = scheme.changing(
                code_owner.id, code=scheme.find_free_code(code_owner.name, listed_codes)
            )
        if existing:
            code = existing.code if row.code is None else row.code
            scheme = scheme.changing(existing.id, code=code, colour=row.colour or existing.colour)
        else:
            code = scheme.find_free_code(row.name, listed_codes) if row.code is None else row.code
            scheme = scheme.adding(row.name, colour=row.colour, code=code)
    return scheme
