"""Header comments that carry a unit and a CRS, for which PLY has no keyword.

The CRS is stored as its authority code, because common readers limit a comment to 1,024 bytes.
"""

import json
from contextlib import suppress

from pyproj import CRS
from pyproj.exceptions import CRSError

from mpg.scans.header import EXPORT_SIGNATURE, ScanHeader, Unit

UNIT_COMMENT = f"comment {EXPORT_SIGNATURE} unit "
CRS_COMMENT = f"comment {EXPORT_SIGNATURE} crs "


def format_crs_comments(header: ScanHeader) -> list[str]:
    """Return the PLY comment lines that record the unit and the CRS of `header`."""
    comments = [f"comment CRS {json.dumps(header.crs_name)}"] if header.crs_name else []
    if unit := header.unit:
        comments.append(UNIT_COMMENT + json.dumps([unit.name, unit.metres, unit.vertical_metres]))
    if header.crs_wkt:
        crs = CRS(header.crs_wkt)
        authorities = [part.to_authority(min_confidence=90) for part in crs.sub_crs_list or [crs]]
        if authorities[0]:
            comments.append(CRS_COMMENT + "+".join(map(":".join, filter(None, authorities))))
    return comments


def parse_crs_comments(header_lines: list[bytes]) -> tuple[CRS | None, Unit | None]:
    """Return the CRS and the unit in `header_lines`, with None for an absent or invalid one."""
    crs, unit = None, None
    for line in (raw_line.decode(errors="replace") for raw_line in header_lines):
        with suppress(CRSError, ValueError, TypeError):
            if line.startswith(CRS_COMMENT):
                crs = CRS(line.removeprefix(CRS_COMMENT))
            elif line.startswith(UNIT_COMMENT):
                name, metres, vertical_metres = json.loads(line.removeprefix(UNIT_COMMENT))
                unit = Unit(str(name), metres and float(metres), float(vertical_metres))
    return crs, unit
