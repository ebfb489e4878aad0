"""Point cloud file I/O: chunked reading, a memory-mapped cache, and writing labelled copies."""

from mpg.scans.crs_check import describe_crs_conflict
from mpg.scans.formats import (
    SUFFIXES,
    compute_fingerprint,
    preview_columns,
    read_field,
    read_header,
)
from mpg.scans.frame import Frame, ReadOptions
from mpg.scans.header import ScanHeader
from mpg.scans.scan import Scan, load_scan

__all__ = [
    "SUFFIXES",
    "Frame",
    "ReadOptions",
    "Scan",
    "ScanHeader",
    "compute_fingerprint",
    "describe_crs_conflict",
    "load_scan",
    "preview_columns",
    "read_field",
    "read_header",
]
