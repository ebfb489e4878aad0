"""A scan decoded once into memory-mapped arrays, whatever its format."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
from filelock import FileLock

from mpg.arrays import get_map_mode, load_array
from mpg.atomic import replace_atomically
from mpg.errors import ProjectError, ScanError
from mpg.progress import Listener, Progress, ignore_event
from mpg.scans.colours import to_uint8_colours
from mpg.scans.formats import compute_fingerprint, read_chunks, read_header
from mpg.scans.frame import Frame, ReadOptions
from mpg.scans.header import MAX_DISTANCE_METRES, ScanHeader
from mpg.scans.statistics import OPTIONAL_ROLES, ScanStatistics, read_channels

CACHE_VERSION = 2
ARRAY_LAYOUTS: dict[str, tuple[type, tuple[int, ...]]] = {
    "xyz": (np.float32, (3,)),
    "usable": (np.bool_, ()),
    "rgb": (np.uint8, (3,)),
    "intensity": (np.float32, ()),
    "returns": (np.uint8, (2,)),
}
DECODING_FRACTION = 0.8  # of the progress bar
DEFAULT_READ_OPTIONS = ReadOptions()
MISSING_FILE_ERRORS = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


@dataclass(frozen=True, eq=False)
class Scan:
    """Holds a scan's points as arrays in file order. A constant channel counts as missing.

    The file's own classes are deliberately excluded, so that they cannot leak into a model.
    """

    frame: Frame
    bounds: np.ndarray  # (2, 3), of the usable points
    intensity_range: tuple[float, float]  # robust low and high; (0, 1) without intensity
    xyz: np.ndarray  # (N, 3) float32 local metres, z up; invalid coordinates are set to 0
    usable: np.ndarray  # (N,) bool: False for withheld points and invalid coordinates
    rgb: np.ndarray | None = None  # (N, 3) uint8
    intensity: np.ndarray | None = None  # (N,) float32, as in the file
    returns: np.ndarray | None = None  # (N, 2) uint8: return number and number of returns
    inlier_bounds: np.ndarray | None = None  # (2, 3); read it through `core_bounds`

    @property
    def core_bounds(self) -> np.ndarray:
        """The (2, 3) bounds of the usable points, excluding small or remote outlier groups."""
        return self.bounds if self.inlier_bounds is None else self.inlier_bounds

    def __len__(self) -> int:
        return len(self.xyz)


def load_scan(
    path: Path,
    cache_root: Path,
    *,
    orientation: ReadOptions = DEFAULT_READ_OPTIONS,
    listener: Listener = ignore_event,
) -> Scan:
    """Memory-map a scan from `cache_root`, decoding it first if its cache is absent or corrupt.

    Each scan has a subdirectory named by its fingerprint, so scans and processes may share
    `cache_root`. Raises ScanError for an unreadable scan, and ProjectError for an unusable cache.
    """
    key = json.dumps([CACHE_VERSION, compute_fingerprint(path), orientation.to_json()])
    directory = Path(cache_root) / f"points-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    if scan := _try_map_cache(directory):
        return scan
    header = read_header(path, orientation.columns)
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock")):
            if scan := _try_map_cache(directory):
                return scan
            with replace_atomically(directory, durable=False) as temporary_directory:
                temporary_directory.mkdir()
                _decode_to_cache(header, orientation, temporary_directory, listener)
            return _map_cache(directory)
    except OSError as error:
        raise ProjectError(
            f"{header.path.name} cannot be cached in {cache_root}: {error.strerror}. "
            "Free some space, or move the project to a writable folder."
        ) from error


def _try_map_cache(directory: Path) -> Scan | None:
    """Return the scan cached in `directory`, or None if the cache is missing or malformed."""
    try:
        return _map_cache(directory)
    except (*MISSING_FILE_ERRORS, ValueError, LookupError, TypeError, AttributeError):
        return None


def _map_cache(directory: Path) -> Scan:
    """Memory-map the scan cached in `directory`. Raise ValueError if an array is corrupt."""
    arrays: dict[str, Any] = {}
    try:
        metadata = json.loads((directory / "scan.json").read_bytes())
        for name, expected_fingerprint in metadata["arrays"].items():
            dtype, shape = ARRAY_LAYOUTS[name]
            mapped = np.memmap(directory / name, dtype, get_map_mode())
            arrays[name] = np.asarray(mapped).reshape(-1, *shape)
            if compute_fingerprint(directory / name) != expected_fingerprint:
                raise ValueError(f"{name} is corrupt")
    except MISSING_FILE_ERRORS:
        raise
    except OSError as error:  # such as a lack of file descriptors or of address space
        raise ProjectError(
            f"The cache {directory} cannot be opened: {error.strerror}. "
            "Close some scans or other programs, and check the directory's permissions."
        ) from error
    frame = Frame(**metadata["frame"] | {"origin": np.array(metadata["frame"]["origin"])})
    low, high = metadata["intensity_range"]
    bounds, core_bounds = np.array(metadata["bounds"]), np.array(metadata["core_bounds"])
    return Scan(frame, bounds, (low, high), **arrays, inlier_bounds=core_bounds)


def _decode_to_cache(
    header: ScanHeader, orientation: ReadOptions, directory: Path, listener: Listener
) -> None:
    """Decode a scan into one array file per channel and scan.json in `directory`.

    The origin, outliers and colour depth depend on all points, so a first pass spills the chunks to
    a temporary file and a second pass converts them.
    """
    task = f"Reading {header.path.name}"
    statistics = ScanStatistics(header.point_count)
    with TemporaryFile(dir=directory) as spill_file, ExitStack() as stack:
        listener(Progress(task, 0, header.point_count))
        for point_slice, source_chunk in read_chunks(header):
            channels = read_channels(header, source_chunk)
            statistics.add_chunk(channels)
            for values in channels.values():
                np.save(spill_file, values)
            listener(Progress(task, point_slice.stop * DECODING_FRACTION, header.point_count))
        if statistics.is_empty():
            raise ScanError(
                f"{header.path.name} has only withheld or invalid points. "
                "Check the export that created it."
            )
        frame = statistics.create_frame(header, orientation)
        core_radius = statistics.estimate_core_radius(frame)
        colour_maximum = statistics.estimate_colour_maximum()
        names = [
            "xyz",
            "usable",
            *(name for name in OPTIONAL_ROLES if statistics.has_variation(name)),
        ]
        files = {name: stack.enter_context((directory / name).open("wb")) for name in names}
        bounds = core_bounds = np.array([[np.inf] * 3, [-np.inf] * 3])
        written_count = 0
        for chunk in _read_spilled_chunks(spill_file, list(channels)):
            xyz, usable, is_core = _to_local_coordinates(
                chunk["xyz"], chunk["usable"], frame, core_radius
            )
            bounds = _extend_bounds(bounds, xyz, usable)
            core_bounds = _extend_bounds(core_bounds, xyz, is_core)
            chunk |= {"xyz": xyz, "usable": usable}
            if "rgb" in files:
                chunk["rgb"] = to_uint8_colours(chunk["rgb"], colour_maximum)
            for name, file in files.items():
                file.write(_interleave_channels(chunk[name], ARRAY_LAYOUTS[name][0]).data)
            written_count += len(usable)
            progress = written_count + (header.point_count - written_count) * DECODING_FRACTION
            listener(Progress(task, progress, header.point_count))
    metadata = {
        "frame": asdict(frame) | {"origin": frame.origin.tolist()},
        "bounds": bounds.tolist(),
        "core_bounds": core_bounds.tolist(),
        "intensity_range": statistics.estimate_intensity_range(),
        "arrays": {name: compute_fingerprint(directory / name) for name in names},
    }
    (directory / "scan.json").write_text(json.dumps(metadata))


def _read_spilled_chunks(
    spill_file: IO[bytes], names: list[str]
) -> Iterator[dict[str, np.ndarray]]:
    """Yield the chunks saved to `spill_file` so far, each with one array per name in `names`."""
    end = spill_file.tell()
    spill_file.seek(0)
    while spill_file.tell() < end:
        yield {name: load_array(spill_file) for name in names}


def _to_local_coordinates(
    file_xyz: np.ndarray, usable: np.ndarray, frame: Frame, core_radius: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (3, N) local coordinates, the usable mask, and that mask limited to `core_radius`."""
    with np.errstate(invalid="ignore", over="ignore"):
        xyz = frame.to_local(file_xyz.T).T.astype(np.float32)
    distances = np.abs(xyz).max(axis=0)
    is_core = distances <= core_radius
    # Scanners write a failed return as zeros, which lie far outside a georeferenced scan.
    is_placeholder = (file_xyz == 0).all(axis=0)
    is_valid = is_core | ((distances <= MAX_DISTANCE_METRES) & ~is_placeholder)
    xyz[:, ~is_valid] = 0
    return xyz, usable & is_valid, usable & is_core


def _extend_bounds(bounds: np.ndarray, xyz: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return (2, 3) `bounds` extended to include the points of (3, N) `xyz` selected by `mask`."""
    low = np.minimum(bounds[0], xyz.min(axis=1, where=mask, initial=np.inf))
    high = np.maximum(bounds[1], xyz.max(axis=1, where=mask, initial=-np.inf))
    return np.stack([low, high])


def _interleave_channels(channels: np.ndarray, dtype: type) -> np.ndarray:
    """Convert a (channels, points) array to a contiguous (points, channels) array of `dtype`."""
    return np.stack(list(np.atleast_2d(channels)), axis=1, dtype=dtype, casting="unsafe")
