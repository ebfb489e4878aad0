"""Warnings about the data that an export changes or omits, shown before it is written."""

from mpg.scans.header import ScanHeader
from mpg.scans.las.copc import has_copc_index
from mpg.scans.las.copying import CLASS_LOOKUP, POINT_FORMAT_UPGRADES, needs_upgrade
from mpg.scans.las.crs import has_crs_keys
from mpg.scans.las.geo_keys import read_geo_keys
from mpg.scans.las.layout import read_layout
from mpg.scans.las.vertical import list_untranslated_keys

EXTERNAL_WAVEFORMS_BIT = 0x04  # in the global encoding


def describe_las_upgrade(header: ScanHeader, suffix: str, highest_code: int) -> str | None:
    """Return a notice if class code `highest_code` forces an upgrade to LAS 1.4, else None."""
    if not header.is_las or suffix.lower() == ".ply":
        return None
    layout = read_layout(header.path)
    if not needs_upgrade(layout, highest_code):
        return None
    notice = (
        f"{header.path.name} is LAS {header.variant}, which holds no code above 31. "
        f"Its copy is LAS 1.4, point format {POINT_FORMAT_UPGRADES[layout.point_format]}."
    )
    if header.crs_name is None and has_crs_keys(layout):
        notice += " Its custom CRS stays as GeoTIFF keys, which some programs ignore in LAS 1.4."
    elif untranslated := list_untranslated_keys(read_geo_keys(layout)):
        notice += (
            f" Its vertical CRS is unknown ({', '.join(untranslated)}) and stays as GeoTIFF keys, "
            "which some programs ignore in LAS 1.4."
        )
    return notice


def list_conversion_warnings(header: ScanHeader, suffix: str, *, per_class: bool) -> list[str]:
    """Return a message for each kind of source data that an export to `suffix` omits."""
    name, is_ply_output = header.path.name, suffix.lower() == ".ply"
    notices = []
    if header.format == "COPC" and not is_ply_output:
        if per_class or suffix.lower() != ".laz":
            notices.append(f"The copy of {name} has no COPC index.")
        elif not has_copc_index(header.path):
            notices.append(f"The COPC index of {name} is invalid, so its copy is plain LAZ.")
    if header.is_las and not is_ply_output and _has_external_waveforms(header):
        notices.append(f"The waveforms of {name} are in a .wdp file, which is not copied.")
    if (
        header.is_las
        and not is_ply_output
        and read_layout(header.path).get_record_data(CLASS_LOOKUP)
    ):
        notices.append(f"The copy of {name} omits the names of its previous classes.")
    if header.unread_fields and not (header.format == "PLY" and is_ply_output):
        notices.append(f"The copy of {name} leaves out: {', '.join(header.unread_fields)}.")
    elif header.unread_fields and per_class:
        notices.append(f"The per-class files of {name} contain only vertices.")
    if header.crs_name and is_ply_output:
        notices.append(f"PLY holds no CRS. The copy of {name} is in {header.crs_name}.")
    return notices


def _has_external_waveforms(header: ScanHeader) -> bool:
    """Return whether a LAS file stores its waveforms in a separate .wdp file."""
    return bool(read_layout(header.path).header["encoding"] & EXTERNAL_WAVEFORMS_BIT)
