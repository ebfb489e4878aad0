"""Per-voxel predictions and evidence, stored in the project's `predictions` directory.

A large scan is slow to label, so the voxels on screen are stored first, as amendments to the
last complete prediction. The name of such a result lists its parts, oldest first: "base+one+two",
or "+one+two" if there has been no complete one.
"""

import json
import operator
import os
import re
import secrets
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import ClassVar, Generic, Literal, Self, TypeVar

import numpy as np

from mpg.arrays import ArrayRecord, Columns, map_array
from mpg.atomic import remove_path, replace_atomically
from mpg.errors import ProjectError

PROVENANCE_FILE_NAME = "stamp.json"
AMENDMENT_SEPARATOR = "+"
MAX_AMENDMENTS = 8  # each is opened whenever a point is looked up
_RESULT_NAME_PATTERN = re.compile(r"[0-9a-f]{16}(\.npy)?")
_OWNED_FILE_PATTERN = re.compile(rf"\.partial-.*|{_RESULT_NAME_PATTERN.pattern}")
_VALUE_DTYPES = (np.uint16, np.float16, np.bool_)
_CORRUPTION_ERRORS = (
    *(FileNotFoundError, NotADirectoryError, IsADirectoryError),
    *(ValueError, LookupError, TypeError, AttributeError, EOFError, RecursionError),
)


class DamagedResultError(ProjectError):
    """A result is missing or malformed, rather than just unreadable for the moment."""


class _StoredArrays(ArrayRecord):
    """A record whose file names are part of the project format, whatever its fields are called."""

    FILE_NAMES: ClassVar[tuple[str, ...]]  # in the order of the fields

    def save(self, directory: Path) -> None:
        """Write each array to its file in `directory`."""
        directory.mkdir(parents=True, exist_ok=True)
        for file_name, array in zip(self.FILE_NAMES, self._get_arrays().values(), strict=True):
            np.save(directory / file_name, array)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Return the record, memory-mapped from the files in `directory`."""
        return cls(*(map_array(directory / file_name) for file_name in cls.FILE_NAMES))


@dataclass(frozen=True, eq=False)
class Prediction(_StoredArrays, Columns):
    """The predicted class and its confidence for each of V voxels."""

    FILE_NAMES = ("class_id.npy", "confidence.npy")

    class_id: np.ndarray  # (V,) uint16
    confidence: np.ndarray  # (V,) float16, 0 to 1


@dataclass(frozen=True, eq=False)
class Evidence(_StoredArrays):
    """The network's outputs for each of V voxels, with pseudo-labels before thresholding."""

    FILE_NAMES = (
        *("class_id.npy", "confidence.npy", "support.npy", "ppf_class.npy", "ppf_confidence.npy"),
        *("plf_class.npy", "plf_agreement.npy", "plf_entropy.npy"),
    )

    class_id: np.ndarray  # (V,) uint16: the class that MPG predicts
    confidence: np.ndarray  # (V,) float16
    support: np.ndarray  # (V,) float16: the preview's probability of that class at the time
    ppf_class: np.ndarray  # (V,) uint16
    ppf_confidence: np.ndarray  # (V,) float16; PPF keeps those at or above its threshold
    plf_class: np.ndarray  # (V,) uint16: the teacher's class in the first view
    plf_agreement: np.ndarray  # (V,) bool: its class in the second view is the same
    plf_entropy: np.ndarray  # (V,) float16, 0 to 1; PLF keeps agreeing voxels below its limit


@dataclass(frozen=True)
class Provenance:
    """The inputs from which a result was computed."""

    index_name: str  # names the point-to-voxel index
    revision: int  # the project revision that it was computed from
    run_name: str | None  # the training run that produced it, if any
    sources_checksum: int = 0  # of the ids of the scans that a prediction was trained on
    image_revision: int = 0  # changes whenever the available image features do

    @property
    def is_interim(self) -> bool:
        """Whether the run was still in progress, in which case `run_name` ends with its step."""
        return ", stage " in str(self.run_name)


ResultKind = Literal["prediction", "evidence"]
RESULT_KINDS: tuple[ResultKind, ...] = ("prediction", "evidence")
Values = TypeVar("Values", Prediction, Evidence)
Span = tuple[int, int]  # a block's first voxel, and the one past its last


def split_result_name(name: str | None) -> list[str]:
    """Return the names of the parts that make up the result `name`, oldest first."""
    return list(filter(None, (name or "").split(AMENDMENT_SEPARATOR)))


@dataclass(frozen=True, eq=False)
class ResultPart(Generic[Values]):
    """One stored directory, with the values of all of a scan's voxels or of some blocks."""

    name: str
    values: Values
    provenance: Provenance
    spans: list[Span]  # the voxel ranges of the rows, concatenated; empty for all voxels

    @property
    def span_offsets(self) -> dict[Span, int]:
        """The row of `values` at which each span starts."""
        lengths = (stop - start for start, stop in self.spans)
        return dict(zip(self.spans, accumulate(lengths, initial=0)))


@dataclass(frozen=True, eq=False)
class Result(Generic[Values]):
    """A scan's per-voxel values and its point-to-voxel index.

    Stored class ids must be passed through `Scheme.resolve_ids`.
    """

    parts: Sequence[ResultPart[Values]]  # the last part that covers a voxel takes precedence
    voxel_of_point: np.ndarray  # (N,) int32; -1 for a point that is not usable

    @property
    def name(self) -> str:
        """The names of the parts, joined as the module docstring describes."""
        prefix = AMENDMENT_SEPARATOR if self.parts[0].spans else ""
        return prefix + AMENDMENT_SEPARATOR.join(part.name for part in self.parts)

    @property
    def provenance(self) -> Provenance:
        """The provenance of the oldest part."""
        return self.parts[0].provenance

    @property
    def values(self) -> Values:
        """The values of a result without amendments, which includes all evidence."""
        (only_part,) = self.parts
        return only_part.values

    @cached_property
    def amended_spans(self) -> dict[Span, tuple[int, int]]:
        """For each amended span, the index of its newest part and its first row in that part."""
        parts = enumerate(self.parts)
        return {
            span: (index, row) for index, part in parts for span, row in part.span_offsets.items()
        }

    def look_up(self, points: np.ndarray | slice, name: str) -> np.ndarray:
        """Return the field `name` at point indices `points`; 0 (`NO_CLASS`) where it is absent."""
        voxels, first_part = self.voxel_of_point[points], self.parts[0]
        values = getattr(first_part.values, name).take(voxels, mode="clip")
        values[(voxels < 0) | bool(first_part.spans)] = 0
        if self.amended_spans:
            self._apply_amendments(values, voxels, name)
        return values

    def _apply_amendments(self, values: np.ndarray, voxels: np.ndarray, name: str) -> None:
        """Overwrite `values` in place with the field `name` of the amendments at `voxels`."""
        spans = sorted(self.amended_spans)
        starts, stops = np.array(spans).T
        span_parts, first_rows = np.array([self.amended_spans[span] for span in spans]).T
        span_index = (
            starts.searchsorted(voxels, side="right") - 1
        )  # the last span to start by each voxel
        voxel_parts = np.where(
            (span_index >= 0) & (voxels < stops[span_index]), span_parts[span_index], -1
        )
        for part_index in np.unique(span_parts):
            selected = np.flatnonzero(voxel_parts == part_index)
            rows = voxels[selected] + (first_rows - starts)[span_index[selected]]
            values[selected] = getattr(self.parts[part_index].values, name).take(rows, mode="clip")


@dataclass(frozen=True)
class ResultStore:
    """A directory of immutable results, to which any process may add one under a new name.

    A result takes effect only when `Project.commit_results` accepts it.
    """

    directory: Path

    def add_result(
        self,
        values: Prediction | Evidence,
        provenance: Provenance,
        index_file: Path,
        spans: Sequence[Span] = (),
    ) -> str:
        """Store the `values` of a whole scan or of its `spans`, and return the new part's name."""
        index_path, name = self.store_index(provenance.index_name, index_file), secrets.token_hex(8)
        with replace_atomically(self._get_path(name)) as temporary_path:
            values.save(temporary_path)
            metadata = {
                "index": provenance.index_name,
                "revision": provenance.revision,
                "run": provenance.run_name,
                "sources": provenance.sources_checksum,
                "images": provenance.image_revision,
                "bytes": _get_total_bytes(temporary_path, index_path),
                "spans": spans,
            }
            (temporary_path / PROVENANCE_FILE_NAME).write_text(json.dumps(metadata))
        return name

    def add_point_classes(self, chunks: Iterable[np.ndarray], point_count: int) -> str:
        """Store consecutive `chunks` of class ids as a prediction by point, and return its name.

        Its index leads from each point to the row of its class. It has no confidences.
        """
        index_name, last_id = secrets.token_hex(8), 0
        index_path = self._get_path(f"{index_name}.npy")
        with replace_atomically(index_path) as temporary_path, temporary_path.open("wb") as file:
            header = {"descr": "<i4", "fortran_order": False, "shape": (point_count,)}
            np.lib.format.write_array_header_1_0(file, header)
            for class_ids in chunks:
                file.write(class_ids.astype("<i4").tobytes())
                last_id = max(last_id, int(class_ids.max(initial=0)))
        rows = Prediction(
            np.arange(last_id + 1, dtype=np.uint16), np.zeros(last_id + 1, np.float16)
        )
        return self.add_result(rows, Provenance(index_name, 0, None), index_path)

    def amend_result(
        self,
        earlier: Result[Prediction] | None,
        blocks: Mapping[Span, Prediction],
        provenance: Provenance,
        index_file: Path,
    ) -> Result[Prediction]:
        """Store `blocks` as an amendment, and return the `earlier` result with it applied."""
        if earlier is None or earlier.provenance.index_name != provenance.index_name:
            earlier = Result([], map_array(index_file))
        # By part index: the amended blocks that `blocks` does not replace.
        retained: defaultdict[int, dict[Span, Prediction]] = defaultdict(dict)
        for (start, stop), (part_index, row) in earlier.amended_spans.items():
            if (start, stop) not in blocks:
                values = earlier.parts[part_index].values
                retained[part_index][start, stop] = values[row : row + stop - start]
        if len(retained) >= MAX_AMENDMENTS:  # merge the smallest amendment into the new one
            smallest_index = min(retained, key=lambda part_index: len(retained[part_index]))
            blocks = {**blocks, **retained.pop(smallest_index)}
        kept_parts = [
            part for index, part in enumerate(earlier.parts) if index in retained or not part.spans
        ]
        new_values = Prediction.concatenate(list(blocks.values()))
        new_name = self.add_result(new_values, provenance, index_file, list(blocks))
        return Result([*kept_parts, self._load_part(Prediction, new_name)], earlier.voxel_of_point)

    def store_index(self, name: str, index_file: Path) -> Path:
        """Copy the point-to-voxel `index_file` into the store, and return the copy's path.

        Results need their own copy, because the cache may be deleted.
        """
        index_path = self._get_path(f"{name}.npy")
        if not _has_same_size(index_path, index_file):
            with replace_atomically(index_path) as temporary_path:
                shutil.copyfile(index_file, temporary_path)
        return index_path

    def load(self, kind: type[Values], name: str, point_count: int) -> Result[Values]:
        """Memory-map the result `name` of a scan with `point_count` points.

        Raises `DamagedResultError` if it is missing or malformed.
        """
        with self._translate_read_errors():
            parts = [self._load_part(kind, part_name) for part_name in split_result_name(name)]
            (index_name,) = {part.provenance.index_name for part in parts}
            index = map_array(self._get_path(f"{index_name}.npy"))
            if index.shape != (point_count,) or index.dtype != np.int32:
                raise ValueError("the index does not fit the scan")
            result = Result(parts, index)
            if result.name != name or not all(part.spans for part in parts[1:]):
                raise ValueError("the parts do not match the result's name")
            if kind is Evidence and result.amended_spans:
                raise ValueError("only predictions are amended")
            return result

    def verify_result(self, name: str) -> dict[str, Provenance]:
        """Check the file sizes of the result `name`, and return its provenance by part name.

        No array is read. Raises `DamagedResultError` if a file is missing or truncated.
        """
        with self._translate_read_errors():
            return {
                part_name: self._read_provenance(part_name)[0]
                for part_name in split_result_name(name) or [name]
            }

    def _load_part(self, kind: type[Values], name: str) -> ResultPart[Values]:
        """Memory-map the part `name`. Raises `ValueError` if its arrays are inconsistent."""
        provenance, spans = self._read_provenance(name)
        values = kind.load(self._get_path(name))
        voxel_count = sum(stop - start for start, stop in spans) if spans else len(values.class_id)
        are_arrays_valid = all(
            array.shape == (voxel_count,) and array.dtype in _VALUE_DTYPES
            for array in vars(values).values()
        )
        are_spans_valid = all(0 <= start < stop < 2**31 for start, stop in spans)
        if not (voxel_count and are_arrays_valid and are_spans_valid):
            raise ValueError(f"the arrays of {name} do not match its spans or each other")
        return ResultPart(name, values, provenance, spans)

    def _read_provenance(self, name: str) -> tuple[Provenance, list[Span]]:
        """Return the provenance and spans of the part `name`, after checking its file sizes."""
        if not (path := self._get_path(name) / PROVENANCE_FILE_NAME).is_file():
            raise FileNotFoundError(path)
        metadata = json.loads(path.read_bytes())
        if metadata["bytes"] != _get_total_bytes(
            path.parent, self._get_path(f"{metadata['index']}.npy")
        ):
            raise ValueError("a file is missing or truncated")
        spans = [
            (operator.index(start), operator.index(stop))
            for start, stop in metadata.get("spans", ())
        ]
        provenance = Provenance(
            metadata["index"],
            metadata["revision"],
            metadata["run"],
            metadata.get("sources", 0),
            metadata.get("images", 0),
        )
        return provenance, spans

    def delete_result(self, name: str) -> None:
        """Delete the part `name`. An invalid name is ignored."""
        if _RESULT_NAME_PATTERN.fullmatch(name):
            remove_path(self._get_path(name))

    def delete_unreferenced(self, referenced_parts: Mapping[str, Provenance]) -> None:
        """Delete all parts, indices and temporary files that `referenced_parts` do not need.

        No worker may be running.
        """
        referenced_names = {
            *referenced_parts,
            *(f"{provenance.index_name}.npy" for provenance in referenced_parts.values()),
        }
        for path in list(self.directory.glob("*")):
            if path.name not in referenced_names and _OWNED_FILE_PATTERN.fullmatch(path.name):
                remove_path(path)

    def _get_path(self, name: str) -> Path:
        """Return the path of `name`, an untrusted string that must not lead out of the store."""
        if not _RESULT_NAME_PATTERN.fullmatch(name):
            raise ValueError(f"{name} does not name a result")
        return self.directory / name

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        """Convert the block's read errors to `DamagedResultError` or `ProjectError`."""
        try:
            yield
        except _CORRUPTION_ERRORS as error:
            raise DamagedResultError(
                f"A prediction in {self.directory} is damaged, or has just been replaced. The "
                "labels are safe: try again, or open the project in the window to make a new one."
            ) from error
        except OSError as error:
            raise ProjectError(
                f"A prediction in {self.directory} cannot be read: {error.strerror}. Try again."
            ) from error


def _has_same_size(copy: Path, original: Path) -> bool:
    """Return whether two array files are equal in size. Comparing contents is too slow."""
    with suppress(*_CORRUPTION_ERRORS):
        return copy.is_file() and map_array(copy).nbytes == map_array(original).nbytes
    return False


def _get_total_bytes(part_directory: Path, index_path: Path) -> int:
    """Return the total size of a part's array files and its index file.

    Raises `FileNotFoundError` unless all are regular files, because opening a pipe would block.
    """
    with os.scandir(part_directory) as entries:
        arrays: list[Path | os.DirEntry[str]] = [
            index_path,
            *(entry for entry in entries if entry.name.endswith(".npy") and entry.name[0] != "."),
        ]
    if not all(array.is_file() for array in arrays):
        raise FileNotFoundError(part_directory)
    return sum(array.stat().st_size for array in arrays)
