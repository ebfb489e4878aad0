"""The points that a scan's file classifies as noise, which exports keep and no overlay colours."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpg.arrays import Columns
from mpg.atomic import replace_atomically
from mpg.errors import MpgError
from mpg.progress import Listener, Progress
from mpg.project import Labelling, Scheme, Snapshot
from mpg.scans import ScanHeader
from mpg.scans.formats import read_chunks
from mpg.scans.header import CLASS_FIELD
from mpg.workflows.export.codes import get_export_codes
from mpg.workflows.export.noise import get_preserved_codes, get_preserved_mask, read_noise_codes


@dataclass(frozen=True, eq=False)
class NoisePoints(Columns):
    """The M points of one scan that have an ASPRS noise code in its file."""

    point_indices: np.ndarray  # (M,) ascending
    codes: np.ndarray  # (M,) uint8

    def compute_mask(
        self, header: ScanHeader, scheme: Scheme, point_indices: np.ndarray, labelling: Labelling
    ) -> np.ndarray:
        """Return the (N,) mask of `point_indices` that a default export writes as noise."""
        export_codes = get_export_codes(scheme, header.path.suffix, native=False).values()
        is_preserved = np.isin(self.codes, get_preserved_codes(header, scheme, export_codes))
        is_noise = np.isin(point_indices, self.point_indices[is_preserved])
        return get_preserved_mask(is_noise, labelling.origin)


def load_noise_points(
    snapshot: Snapshot, scan_ids: Sequence[int], listener: Listener
) -> list[NoisePoints | None]:
    """Return the noise of each of `scan_ids`, or None if it has none.

    The first call for a scan reads its whole file, so do not make it on the GUI thread.
    """
    results = []
    for entry in map(snapshot.get_scan, scan_ids):
        entry.verify_file()
        directory = snapshot.paths.get_cache_directory(entry) / "view" / "noise"
        results.append(_load_or_read_noise(entry.read_header(), directory, listener) or None)
    return results


def _load_or_read_noise(header: ScanHeader, directory: Path, listener: Listener) -> NoisePoints:
    """Return the noise that is cached in `directory`, reading and caching it if necessary."""
    with suppress(OSError, ValueError, EOFError):
        return NoisePoints.concatenate([NoisePoints.load(directory)])  # a copy, to free the files
    parts = [NoisePoints(np.empty(0, np.uint32), np.empty(0, np.uint8))]
    codes = get_preserved_codes(header, Scheme(), ())
    for point_slice, chunk in (
        read_chunks(header) if codes and header.find_field(CLASS_FIELD) else ()
    ):
        listener(Progress("Finding noise", point_slice.stop, header.point_count))
        noise_codes = read_noise_codes(header, chunk, codes)
        rows = np.flatnonzero(noise_codes)
        parts.append(NoisePoints((point_slice.start + rows).astype(np.uint32), noise_codes[rows]))
    noise = NoisePoints.concatenate(parts)
    # The cache of an archived project may be read-only.
    with suppress(OSError, MpgError), replace_atomically(directory, durable=False) as staged_path:
        noise.save(staged_path)
    return noise
