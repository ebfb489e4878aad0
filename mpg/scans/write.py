"""Writing a labelled copy of a scan, which is verified before it is renamed to its final path."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from mpg.atomic import write_atomically
from mpg.errors import ExportError, ScanError
from mpg.progress import Listener, Progress, ignore_event
from mpg.scans.formats import read_chunks, read_header
from mpg.scans.frame import ReadOptions
from mpg.scans.header import CLASS_FIELD, ORIGINAL_CLASS_FIELD, Chunk, FieldArrays, ScanHeader
from mpg.scans.las.conversion import LasConversionEncoder, count_required_extras
from mpg.scans.las.copying import LasCopyEncoder
from mpg.scans.las.extra_bytes import check_field_count, read_extra_fields
from mpg.scans.las.layout import read_layout
from mpg.scans.ply.conversion import PlyConversionEncoder
from mpg.scans.ply.copying import PlyCopyEncoder

WRITING_FRACTION = 0.6  # of the progress bar; the rest is verification
SAMPLED_POINTS = 200  # of each chunk

# Receives each output path with the temporary path of its verified content, before the rename.
# It may raise an exception to discard the outputs.
VerifiedCallback = Callable[[dict[Path, Path]], None]


@dataclass(frozen=True)
class Annotation:
    """Supplies the fields that an export adds: "classification" and any others, per point slice."""

    codes: Collection[int]  # all that "classification" may hold
    get_values: Callable[[slice], FieldArrays]
    # Replaces values that depend on the source's own fields, given the same points' chunk.
    override: Callable[[slice, Chunk, FieldArrays], FieldArrays] | None = None


class PointWriter(Protocol):
    """A point writer appends encoded rows to one output file."""

    def write(self, rows: np.ndarray) -> None:
        """Append `rows`, as returned by `Encoder.encode_chunk`."""

    def finish(self) -> None:
        """Write the data that follows the points, and finalise the header."""

    def close(self) -> None:
        """Close the file, whether or not `finish` was called."""

    def verify_output(self, on_chunk: Callable[[slice, Chunk], None]) -> bool:
        """Reread the closed file, call `on_chunk` per chunk, and return whether checksums match."""


class Encoder(Protocol):
    """An encoder converts source chunks and annotation values to the rows of an output format."""

    output_names: dict[str, str]  # the output field name of each annotation field

    @property
    def unchanged_fields(self) -> Collection[str]:
        """The source fields that have the same name and values in the output."""

    def encode_chunk(self, chunk: Any, values: FieldArrays) -> np.ndarray:
        """Return one output row per point of `chunk`, including the annotation `values`."""

    def open_writer(self, path: Path, point_count: int) -> PointWriter:
        """Create the file `path` for `point_count` points, and return its writer."""


def check_field_limit(header: ScanHeader, suffix: str) -> None:
    """Raise ExportError if `header` alone shows too many fields for a copy with this `suffix`."""
    if suffix.lower() == ".ply":
        return
    if header.is_las:
        extra_fields = read_extra_fields(read_layout(header.path))
        field_count = sum(not field.is_added for field in extra_fields)
    else:
        field_count = count_required_extras(header)
    added_count = 2 if header.original_class_field else 1  # confidence, and original classes
    check_field_count(header.path, field_count + added_count)


def write_scan(
    header: ScanHeader,
    target: Path | Mapping[int, Path],
    annotation: Annotation,
    listener: Listener = ignore_event,
    on_verified: VerifiedCallback | None = None,
    orientation: ReadOptions | None = None,
) -> list[Path]:
    """Write an annotated copy of a scan as LAS, LAZ or PLY, and return the paths written.

    `target` is one path, or a path per class code to split the scan; its suffix selects the format.
    The unit of `orientation` overrides the file's when a conversion to LAS chooses its scales.
    Raises ExportError if an output cannot be written or fails verification.
    """
    outputs = _plan_outputs(header, target, annotation)
    try:
        with ExitStack() as stack:
            temporary_outputs = {}
            for code, (path, point_count) in outputs.items():
                temporary_path = stack.enter_context(write_atomically(path))
                temporary_outputs[code] = temporary_path, point_count
            _write_and_verify(
                header, temporary_outputs, annotation, listener, orientation or ReadOptions()
            )
            if on_verified:
                on_verified({outputs[code][0]: temporary_outputs[code][0] for code in outputs})
    except OSError as error:
        raise ExportError(
            f"{path} cannot be written: {error.strerror or error}. "
            "Free some space, or choose another folder."
        ) from error
    return [path for path, _ in outputs.values()]


def _plan_outputs(
    header: ScanHeader, target: Path | Mapping[int, Path], annotation: Annotation
) -> dict[int | None, tuple[Path, int]]:
    """Return the path and point count of each non-empty output by class code (None for all)."""
    if isinstance(target, Path):
        return {None: (target, header.point_count)}
    counts = np.zeros(256, int)
    for _, values in _read_annotated_chunks(header, annotation):
        counts += np.bincount(values[CLASS_FIELD], minlength=256)
    return {code: (path, int(counts[code])) for code, path in target.items() if counts[code]}


def _write_and_verify(
    header: ScanHeader,
    temporary_outputs: dict[int | None, tuple[Path, int]],
    annotation: Annotation,
    listener: Listener,
    orientation: ReadOptions,
) -> None:
    """Write each of `temporary_outputs`, reread it, and raise ExportError if it differs."""
    progress = 0.0

    def report_progress(point_count: int, weight: float = 1 - WRITING_FRACTION) -> None:
        """Advance the progress by `point_count` times `weight`, and notify the listener."""
        nonlocal progress
        progress += point_count * weight
        listener(Progress(f"Writing {header.path.name}", round(progress), header.point_count))

    report_progress(0)
    chunks = _read_annotated_chunks(header, annotation)
    first_chunk, first_values = next(chunks)
    first_path, _ = next(iter(temporary_outputs.values()))
    encoder = _create_encoder(
        header, first_path.suffix.lower(), first_values, max(annotation.codes), orientation
    )
    samples = {code: _VerificationSample(encoder) for code in temporary_outputs}
    with ExitStack() as stack:
        writers = {
            code: stack.enter_context(closing(encoder.open_writer(path, point_count)))
            for code, (path, point_count) in temporary_outputs.items()
        }
        for chunk, values in chain([(first_chunk, first_values)], chunks):
            rows = encoder.encode_chunk(chunk, values)
            for code, writer in writers.items():
                selection = (
                    slice(None) if code is None else np.flatnonzero(values[CLASS_FIELD] == code)
                )
                writer.write(rows[selection])
                samples[code].add_points(chunk, values, np.arange(len(rows))[selection])
            report_progress(len(rows), WRITING_FRACTION)
        for writer in writers.values():
            writer.finish()

    def check_chunk(sample: _VerificationSample, point_slice: slice, chunk: Chunk) -> None:
        """Compare a reread `chunk` with `sample`, and report the progress."""
        sample.compare_chunk(point_slice, chunk)
        report_progress(point_slice.stop - point_slice.start)

    for code, writer in writers.items():
        try:
            is_verified = (
                samples[code].fields <= set(read_header(temporary_outputs[code][0]).fields)
                and writer.verify_output(partial(check_chunk, samples[code]))
                and samples[code].is_matched
            )
        except ScanError:
            is_verified = False
        if not is_verified:
            raise ExportError(
                f"The copy of {header.path.name} did not read back as it was written, so it was "
                "discarded. Check the disk, or export to another format."
            )


def _read_annotated_chunks(
    header: ScanHeader, annotation: Annotation
) -> Iterator[tuple[Chunk, FieldArrays]]:
    """Yield each source chunk with its annotation values and its original classes."""
    for point_slice, chunk in read_chunks(header):
        values = _get_validated_values(annotation, point_slice)
        if annotation.override:
            values = annotation.override(point_slice, chunk, values)
        yield chunk, _read_original_classes(header, chunk) | values


def _create_encoder(
    header: ScanHeader,
    suffix: str,
    values: FieldArrays,
    highest_code: int,
    orientation: ReadOptions,
) -> Encoder:
    """Return the encoder from the source format to `suffix`. `values` gives the field types."""
    if suffix == ".ply":
        return (PlyCopyEncoder if header.format == "PLY" else PlyConversionEncoder)(header, values)
    if suffix not in (".las", ".laz"):
        raise ExportError(f"A scan cannot be written as {suffix}. Choose LAS, LAZ or PLY.")
    if header.is_las:
        return LasCopyEncoder(header, values, highest_code)
    return LasConversionEncoder(header, values, orientation)


def _get_validated_values(annotation: Annotation, point_slice: slice) -> FieldArrays:
    """Return the annotation values for `point_slice`. Raise ValueError if they are invalid.

    An out-of-range class code would overflow, or overwrite the flag bits in the same byte.
    """
    values = annotation.get_values(point_slice)
    codes = values[CLASS_FIELD]
    point_count = point_slice.stop - point_slice.start
    for name, column in values.items():
        if len(column) != point_count:
            raise ValueError(
                f"Field {name!r} must have one value per point ({point_count}); got {len(column)}."
            )
    highest_code = min(max(annotation.codes), 255)
    if codes.min() < 0 or codes.max() > highest_code:
        raise ValueError(
            f"Class codes must be from 0 to {highest_code}, as annotation.codes declares; "
            f"got {codes.min()} to {codes.max()}."
        )
    return values | {CLASS_FIELD: codes.astype(np.uint8, copy=False)}


def _read_original_classes(header: ScanHeader, chunk: Chunk) -> FieldArrays:
    """Return the source's own classes under `ORIGINAL_CLASS_FIELD`, or {} if it has none."""
    name = header.original_class_field
    return {ORIGINAL_CLASS_FIELD: np.asarray(chunk[name])} if name else {}


class _VerificationSample:
    """Records evenly spaced points of an output, to check that they decode as expected.

    Checksums verify the bytes, but not that a reader interprets them correctly.
    """

    def __init__(self, encoder: Encoder) -> None:
        self.fields = {*encoder.unchanged_fields, *encoder.output_names.values()}
        self._encoder, self._written_count = encoder, 0
        # The sampled point indices in the output, and the expected values at those indices.
        self._samples: list[tuple[np.ndarray, FieldArrays]] = []
        self._unmatched_count = 0

    @property
    def is_matched(self) -> bool:
        return not self._unmatched_count

    def add_points(self, chunk: Chunk, values: FieldArrays, written_indices: np.ndarray) -> None:
        """Sample from `written_indices`, the points of `chunk` that are appended to the output."""
        sample_count = min(len(written_indices), SAMPLED_POINTS)
        sample_offsets = np.linspace(0, len(written_indices) - 1, sample_count, dtype=int)
        encoder, indices = self._encoder, written_indices[sample_offsets]
        columns = {name: _take_points(chunk[name], indices) for name in encoder.unchanged_fields}
        columns |= {encoder.output_names[name]: column[indices] for name, column in values.items()}
        self._samples.append((self._written_count + sample_offsets, columns))
        self._written_count += len(written_indices)
        self._unmatched_count += len(indices)

    def compare_chunk(self, point_slice: slice, chunk: Chunk) -> None:
        """Count the sampled points in `point_slice` as matched if `chunk` has their values."""
        for indices, expected_columns in self._samples:
            is_in_chunk = (point_slice.start <= indices) & (indices < point_slice.stop)
            chunk_indices = indices[is_in_chunk] - point_slice.start
            if is_in_chunk.any() and all(
                np.array_equal(
                    _take_points(chunk[name], chunk_indices), expected[is_in_chunk], equal_nan=True
                )
                for name, expected in expected_columns.items()
            ):
                self._unmatched_count -= int(is_in_chunk.sum())


def _take_points(column: Any, indices: np.ndarray) -> np.ndarray:
    """Return `column[indices]` as an array, so that laspy unpacks or scales only those points.

    Without the ellipsis, laspy would interpret exactly two indices as a row and a column.
    """
    return np.asarray(column[indices, ...])
