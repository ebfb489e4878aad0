"""The eight classes of XIAMEN-Buildings, and the ground."""

from enum import IntEnum

from mpg.tables import ClassRow


class DemoClass(IntEnum):
    """Lists the classes by LAS code: the ASPRS code for ground, and from 64 up for the rest."""

    WALL = 64
    WINDOW = 65
    BALCONY = 66
    BALUSTRADE = 67
    COLUMN = 68
    EAVE = 69
    ADVERTISING_BOARD = 70
    CLUTTER = 71
    GROUND = 2


_COLOURS = {
    DemoClass.WALL: "#E8C98A",
    DemoClass.WINDOW: "#56B4E9",
    DemoClass.BALCONY: "#0072B2",
    DemoClass.BALUSTRADE: "#F0E442",
    DemoClass.COLUMN: "#D55E00",
    DemoClass.EAVE: "#AA4499",
    DemoClass.ADVERTISING_BOARD: "#FF8FA8",
    DemoClass.CLUTTER: "#009E73",
    DemoClass.GROUND: "#8C6239",
}
CLASSES = tuple(
    ClassRow(member.name.lower().replace("_", " "), member.value, _COLOURS[member])
    for member in DemoClass
)
