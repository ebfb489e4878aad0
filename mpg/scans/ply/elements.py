"""The elements and properties that a PLY header declares, and records with list properties."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from mpg.scans.header import make_unique_name

ASCII = "="  # in place of a byte order
BYTE_ORDERS = {"ascii": ASCII, "binary_little_endian": "<", "binary_big_endian": ">"}
# By numpy code; the first name is written. The specification lacks the last three types.
TYPE_NAMES = {
    "i1": ("char", "int8"),
    "u1": ("uchar", "uint8", "bool"),
    "i2": ("short", "int16"),
    "u2": ("ushort", "uint16"),
    "i4": ("int", "int32"),
    "u4": ("uint", "uint32"),
    "f4": ("float", "float32"),
    "f8": ("double", "float64"),
    "i8": ("int64", "long"),
    "u8": ("uint64", "ulong"),
    "f2": ("float16", "half"),
}
MAX_LIST_LENGTH = 2**27
TYPE_CODES = {name: code for code, names in TYPE_NAMES.items() for name in names}


@dataclass(frozen=True)
class Property:
    """One property of an element. `str` gives its header line."""

    name: str
    type_code: str  # numpy's, of the value or of a list's items
    count_code: str | None = None  # of a list's length

    def __str__(self) -> str:
        list_prefix = f"list {TYPE_NAMES[self.count_code][0]} " if self.count_code else ""
        return f"property {list_prefix}{TYPE_NAMES[self.type_code][0]} {self.name}"


@dataclass(eq=False)
class Element:
    """A named table of `count` records."""

    name: str
    count: int
    properties: list[Property] = field(default_factory=list)


def create_record_dtype(properties: Sequence[Property], byte_order: str) -> np.dtype:
    """Return the structured type of a record, in which a list is an object."""
    return np.dtype(
        [
            (prop.name, "O" if prop.count_code else byte_order + prop.type_code)
            for prop in properties
        ]
    )


def parse_header(lines: Sequence[str]) -> tuple[str, list[Element]]:
    """Return the byte order and the elements of the header `lines` between "ply" and its end.

    Raises ValueError for an invalid line.
    """
    byte_order, elements = None, []
    for line in lines:
        match re.sub(r"\bunsigned\s+", "u", line).split():
            case ["comment" | "obj_info", *_]:
                pass
            case ["format", name, _] if name in BYTE_ORDERS:
                byte_order = BYTE_ORDERS[name]
            case ["element", name, count] if count.isdecimal():
                elements.append(Element(name, int(count)))
            case ["property", "list", count_type, item_type, *words] if elements and words:
                _add_property(elements[-1], words, item_type, count_type)
            case ["property", value_type, *words] if elements and words:
                _add_property(elements[-1], words, value_type)
            case _:
                raise ValueError(f"its header has the invalid line {line[:60]!r}")
    if byte_order is None:
        raise ValueError("its header has no format line")
    return byte_order, elements


def parse_list_records(lines: Sequence[bytes], element: Element) -> np.ndarray:
    """Return the records of the ASCII `lines`, for an element with list properties."""

    def iter_values(tokens: list[bytes]) -> Iterator[object]:
        """Yield the value of each property, consuming `tokens`."""
        for prop in element.properties:
            count = int(tokens.pop(0)) if prop.count_code else 1
            values = np.array([tokens.pop(0) for _ in range(count)]).astype(prop.type_code)
            yield values if prop.count_code else values[0]
        if tokens:
            raise ValueError(f"a record of {element.name!r} has too many values")

    dtype = create_record_dtype(element.properties, ASCII)
    return np.array([tuple(iter_values(line.split())) for line in lines], dtype)


def read_list_records(file: BinaryIO, element: Element, byte_order: str, count: int) -> np.ndarray:
    """Read `count` binary records of an element with list properties."""

    def read_values(type_code: str, value_count: int = 1) -> np.ndarray:
        """Read `value_count` values. Raises ValueError if the file ends first."""
        if not 0 <= value_count <= MAX_LIST_LENGTH:
            raise ValueError(f"a list of {element.name!r} declares {value_count:,} items")
        dtype = np.dtype(byte_order + type_code)
        return np.frombuffer(file.read(value_count * dtype.itemsize), dtype, value_count)

    def read_property(prop: Property) -> object:
        """Read one value, or a list after its length."""
        if prop.count_code:
            return read_values(prop.type_code, int(read_values(prop.count_code)[0]))
        return read_values(prop.type_code)[0]

    rows = [tuple(map(read_property, element.properties)) for _ in range(count)]
    return np.array(rows, create_record_dtype(element.properties, byte_order))


def _add_property(element: Element, words: list[str], *type_names: str) -> None:
    """Append a property to `element`, joining the `words` of its name and making that unique."""
    name, used_names = "_".join(words), [prop.name for prop in element.properties]
    if name in used_names:
        name = make_unique_name(name, used_names, "duplicate_")
    type_codes = []
    for type_name in type_names:
        if not (type_code := TYPE_CODES.get(type_name.lower().removesuffix("_t"))):
            raise ValueError(f"its property {name!r} has the unknown type {type_name!r}")
        type_codes.append(type_code)
    element.properties.append(Property(name, *type_codes))
