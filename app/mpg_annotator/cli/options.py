"""Arguments and options that several commands share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

MAX_SEED = 2**32 - 1


def _validate_positive(value: float | None) -> float | None:
    """Return `value`, or raise BadParameter unless it is None or finite and positive."""
    if value is not None and not 0 < value < math.inf:
        raise BadParameter(f"{value} is not a size above 0.")
    return value


def validate_fraction(value: float) -> float:
    """Return `value`, or raise BadParameter unless it is from 0 to 1."""
    if not 0 <= value <= 1:
        raise BadParameter(f"{value:g} is not a fraction from 0 to 1. Write 95% as 0.95.")
    return value


def _validate_output_directory(path: Path) -> Path:
    """Return `path`, or raise BadParameter if it looks like the name of a scan file."""
    if path.suffix.lower() in (".las", ".laz", ".ply") and not path.is_dir():
        raise BadParameter(
            f"{path.name} is a file name. Give a directory; the outputs are named after the scans."
        )
    return path


def create_suffix_validator(*suffixes: str) -> Callable[[Path | None], Path | None]:
    """Return an option callback that accepts only paths with one of `suffixes`."""

    def validate_suffix(path: Path | None) -> Path | None:
        """Return `path`, or raise BadParameter if it has another suffix."""
        if path and path.suffix.lower() not in suffixes:
            raise BadParameter(f"{path.name} does not end in {' or '.join(suffixes)}.")
        return path

    return validate_suffix


def expand_multivalue_option(arguments: list[str], option: str) -> list[str]:
    """Repeat an option before each of its values, as typer gives an option only one."""
    expanded: list[str] = []
    current_option = ""
    for argument in arguments:
        if argument.startswith("-"):
            current_option = argument.partition("=")[0]
        elif current_option == option and expanded[-1] != option:
            expanded.append(option)
        expanded.append(argument)
    return expanded


Scans = Annotated[
    list[Path], Argument(metavar="SCAN", help="LAS, LAZ, PLY, E57, PCD, PTX, PTS or XYZ files.")
]
ProjectDirectory = Annotated[Path, Argument(metavar="PROJECT", help="A project directory.")]
OutputDirectory = Annotated[
    Path,
    Option(metavar="DIR", callback=_validate_output_directory, help="The output directory."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier results; never a scan.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

# Training
Effort = Annotated[
    Literal["preview", "standard", "thorough", "paper"],
    Option(help="preview takes seconds and standard minutes. The others are meant for a GPU."),
]
Seed = Annotated[int, Option(metavar="N", min=0, max=MAX_SEED, help="Seeds every random choice.")]
Steps = Annotated[
    int | None, Option(metavar="N", min=2, help="Training steps, overriding the effort's default.")
]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")]
Engine = Annotated[str, Option(metavar="NAME", help="auto, numba, triton, torch or minkowski.")]
ImageFeatures = Annotated[
    Literal["auto", "on", "off"],
    Option(
        envvar="MPG_IMAGE_FEATURES",
        show_envvar=False,
        help="Use DINOv2 on rendered views. Without its weights, auto goes on and on fails.",
    ),
]
Voxel = Annotated[
    float | None,
    Option(
        metavar="METRES",
        callback=_validate_positive,
        help="By default it follows the point spacing.",
    ),
]

# Reading
UpAxis = Annotated[Literal["x", "y", "z"] | None, Option(help="For scans whose z is not up.")]
Unit = Annotated[
    float | None,
    Option(
        metavar="METRES", callback=_validate_positive, help="One unit of the scans: 0.001 for mm."
    ),
]
Columns = Annotated[
    str | None,
    Option(
        metavar="ROLES",
        help="The role of each column of a text scan, such as x,y,z,r,g,b,class. Roles: x, y, z, "
        "lon, lat, r, g, b, intensity, class, keep (exported only) and skip.",
    ),
]

# Writing
Format = Annotated[
    Literal["las", "laz", "ply"] | None,
    Option("--format", case_sensitive=False, help="By default the scan's own, or else laz."),
]
MinConfidence = Annotated[
    float,
    Option(
        metavar="FRACTION",
        callback=validate_fraction,
        help="Leave points below it unclassified, such as 0.95. By default all get a class.",
    ),
]
PerClass = Annotated[bool, Option("--per-class", help="Write one file for each class.")]
Evidence = Annotated[bool, Option("--evidence", help="Add PPF's and PLF's fields.")]
LabelOrigin = Annotated[bool, Option("--label-origin", help="Add how each point got its class.")]
Instances = Annotated[
    bool,
    Option("--instances", help="Number each window, door... in instance_id and objects.csv."),
]
