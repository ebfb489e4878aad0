"""Label classes, and the immutable scheme that lists them."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import index
from typing import Any, Self

import numpy as np

from mpg.errors import LabelError
from mpg.project.class_colours import choose_class_colour

NO_CLASS = 0  # an id, never an export code: ids start at 1, and code 0 is free for any class
MAX_CLASSES = 255
MAX_CLASS_ID = np.iinfo(np.uint16).max
VALID_CODES = range(256)
FIRST_USER_CODE = 64  # LAS gives the lower codes a meaning: 2 is ground, and 7 is noise
LAS_CODES = {"ground": 2, "building": 6}
SHORTCUT_KEYS = tuple(modifier + digit for modifier in ("", "Shift+") for digit in "1234567890")
SCHEME_VERSION = 2
_S3DIS_NAMES = (
    *("ceiling", "floor", "wall", "beam", "column", "window", "door"),
    *("table", "chair", "sofa", "bookcase", "board", "clutter"),
)


@dataclass(frozen=True)
class LabelClass:
    """One class. Labels and predictions refer only to `id`, so the other fields can change."""

    id: int
    name: str
    colour: str  # "#RRGGBB"
    code: int  # the value that an export writes
    key: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.key, str):
            raise TypeError("a class's key must be text")
        if not self.name.strip():
            raise LabelError("A class needs a name.")
        if not NO_CLASS < index(self.id) <= MAX_CLASS_ID:
            raise LabelError(f"A project can make {MAX_CLASS_ID:,} classes in all. Start another.")
        if index(self.code) not in VALID_CODES:
            raise LabelError(f"The code of {self.name} is {self.code}. Choose one from 0 to 255.")
        if not re.fullmatch("#[0-9A-Fa-f]{6}", self.colour):
            raise LabelError(f"The colour of {self.name} is {self.colour}. Write it as #RRGGBB.")

    @property
    def rgb(self) -> tuple[int, ...]:
        """The colour as red, green and blue, each from 0 to 255."""
        return tuple(bytes.fromhex(self.colour[1:]))

    def to_json(self) -> dict[str, Any]:
        """Return the stored form."""
        return {
            "id": self.id,
            "name": self.name,
            "colour": self.colour,
            "code": self.code,
            "key": self.key,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Parse the form that `to_json` returns."""
        return cls(data["id"], data["name"], data["colour"], data["code"], data.get("key", ""))


@dataclass(frozen=True)
class Scheme:
    """An immutable list of classes. Each edit returns a new scheme."""

    classes: tuple[LabelClass, ...] = ()
    merges: tuple[tuple[int, int], ...] = ()  # (merged id, target id), in order
    last_id: int = NO_CLASS
    needs_las_offset: bool = False  # the codes clash with LAS's, so exports add 64

    def __post_init__(self) -> None:
        if len(self) > MAX_CLASSES:
            raise LabelError(f"A project holds at most {MAX_CLASSES} classes.")
        ids = [
            *(label_class.id for label_class in self),
            *(class_id for pair in self.merges for class_id in pair),
        ]
        if not all(
            NO_CLASS <= index(class_id) <= self.last_id <= MAX_CLASS_ID for class_id in [0, *ids]
        ):
            raise ValueError("a class has an id that was never assigned")
        for field_name, values in (
            ("id", [str(label_class.id) for label_class in self]),
            ("name", [label_class.name.casefold() for label_class in self]),
            ("code", [str(label_class.code) for label_class in self]),
            ("key", [label_class.key for label_class in self if label_class.key]),
        ):
            counts = Counter(values)
            if repeated := [value for value in counts if counts[value] > 1]:
                raise LabelError(
                    f"Two classes have the {field_name} {repeated[0]}. Change one of them."
                )

    def __iter__(self) -> Iterator[LabelClass]:
        return iter(self.classes)

    def __len__(self) -> int:
        return len(self.classes)

    def __contains__(self, class_id: int) -> bool:
        return any(label_class.id == class_id for label_class in self)

    def __getitem__(self, class_id: int) -> LabelClass:
        for label_class in self:
            if label_class.id == class_id:
                return label_class
        raise LabelError(f"Class {class_id} is no longer in the project. Choose another.")

    def find(self, name_or_code: str | int) -> LabelClass | None:
        """Return the class with this export code or case-insensitive name, or None."""
        key = name_or_code.strip().casefold() if isinstance(name_or_code, str) else name_or_code
        for label_class in self:
            if key in (label_class.code, label_class.name.casefold()):
                return label_class
        return None

    def find_free_code(self, name: str, reserved: Collection[int | None] = ()) -> int:
        """Return an unused export code for the class `name`, if possible not in `reserved`.

        Codes that LAS readers will not misinterpret come first.
        """
        codes = {label_class.code for label_class in self}
        free_codes = [code for code in _generate_codes(name) if code not in codes]
        return next((code for code in free_codes if code not in reserved), free_codes[0])

    def adding(self, name: str, *, colour: str | None = None, code: int | None = None) -> Self:
        """Return a scheme with the class `name` appended, by default in a free colour and code."""
        colours = [label_class.colour for label_class in self]
        keys = {label_class.key for label_class in self}
        added = LabelClass(
            id=self.last_id + 1,
            name=name.strip(),
            colour=colour or choose_class_colour(name, colours),
            code=self.find_free_code(name) if code is None else code,
            key=next((key for key in SHORTCUT_KEYS if key not in keys), ""),
        )
        return replace(self, classes=(*self.classes, added), last_id=added.id)

    def changing(self, class_id: int, **changes: Any) -> Self:
        """Return a scheme with `changes` to the name, colour, code or key of class `class_id`."""
        changed = replace(self[class_id], **changes)
        classes = (changed if label_class.id == class_id else label_class for label_class in self)
        return replace(self, classes=tuple(classes))

    def removing(self, class_id: int) -> Self:
        """Return a scheme without `class_id`, whose labels and predictions become `NO_CLASS`."""
        removed = self[class_id]
        remaining = tuple(label_class for label_class in self if label_class != removed)
        return replace(
            self, classes=remaining, needs_las_offset=self.needs_las_offset and bool(remaining)
        )

    def merging(self, class_id: int, *, into: int) -> Self:
        """Return a scheme in which the labels and predictions of `class_id` belong to `into`."""
        remaining = self.removing(class_id)
        return replace(remaining, merges=(*self.merges, (class_id, remaining[into].id)))

    def resolve_ids(self, class_ids: np.ndarray) -> np.ndarray:
        """Map stored `class_ids` to current ones: through merges, or to `NO_CLASS` if removed."""
        return self._current_ids.take(class_ids)

    def find_remapped_ids(self, other: "Scheme") -> set[int]:
        """Return the stored ids that this scheme and `other` resolve differently."""
        return set(np.flatnonzero(self._current_ids != other._current_ids).tolist())

    @cached_property
    def _current_ids(self) -> np.ndarray:
        """The lookup table from each stored id to its current id."""
        table = np.full(MAX_CLASS_ID + 1, NO_CLASS, np.uint16)
        for label_class in self:
            table[label_class.id] = label_class.id
        for merged_id, target_id in reversed(self.merges):
            table[merged_id] = table[target_id]
        return table

    def to_json(self) -> dict[str, Any]:
        """Return the stored form."""
        return {
            "classes": [label_class.to_json() for label_class in self],
            "merges": self.merges,
            "last_id": self.last_id,
            "facade_codes": self.needs_las_offset,
            "version": SCHEME_VERSION,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Parse the form that `to_json` returns, or the unversioned one before it."""
        classes = tuple(map(LabelClass.from_json, data["classes"]))
        merges = tuple((old, new) for old, new in data["merges"])
        is_s3dis = "version" not in data and _is_s3dis_preset(classes, data["last_id"])
        return cls(classes, merges, data["last_id"], bool(data["facade_codes"]) or is_s3dis)


def _is_s3dis_preset(classes: Sequence[LabelClass], last_id: int) -> bool:
    """Return whether an unversioned scheme came from the S3DIS preset, perhaps edited since.

    That preset was stored without `needs_las_offset`, although its codes are not those of LAS.
    """
    reserved = {
        (label_class.code, label_class.name.casefold())
        for label_class in classes
        if label_class.code < FIRST_USER_CODE
    }
    match_count = len(reserved & set(enumerate(_S3DIS_NAMES)))
    return last_id >= len(_S3DIS_NAMES) and 2 * match_count > len(reserved)


def _generate_codes(name: str) -> Iterator[int]:
    """Yield export codes for the class `name` in order of preference."""
    if las_code := LAS_CODES.get(name.strip().casefold()):
        yield las_code
    yield from (*VALID_CODES[FIRST_USER_CODE:], *reversed(VALID_CODES[:FIRST_USER_CODE]))
