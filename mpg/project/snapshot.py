"""Immutable views of a project, for threads and processes that must not access `Project`."""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mpg.errors import LabelError, ScanError
from mpg.locations import get_project_cache_directory
from mpg.progress import Listener, ignore_event
from mpg.project.audits import Audit, find_open_audit
from mpg.project.calibration import CALIBRATION_KEY, Calibration
from mpg.project.checksums import FileChecksum
from mpg.project.classes import NO_CLASS, Scheme
from mpg.project.labels import Labels, Origin
from mpg.project.pins import (
    FinalPrediction,
    ImportedPrediction,
    Pin,
    get_locked_ids,
    get_pin,
    get_previous_name,
)
from mpg.project.results import (
    AMENDMENT_SEPARATOR,
    Evidence,
    Prediction,
    Result,
    ResultKind,
    ResultStore,
)
from mpg.scans import ReadOptions, Scan, ScanHeader, compute_fingerprint, load_scan, read_header
from mpg.scans.scan import CACHE_VERSION


@dataclass(frozen=True)
class ScanEntry:
    """A project's record of one scan."""

    id: int
    path: Path
    fingerprint: str
    point_count: int
    orientation: ReadOptions
    is_done: bool  # frozen: neither its labels nor its prediction change
    prediction_name: str | None  # names in the result store
    evidence_name: str | None
    checksum: FileChecksum

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def has_partial_prediction(self) -> bool:
        """Whether the last preview pass covered only some of the scan's blocks."""
        return AMENDMENT_SEPARATOR in (self.prediction_name or "")

    @property
    def is_present(self) -> bool:
        """Whether the scan's file exists."""
        return os.path.isfile(self.path)  # noqa: PTH113 (Path.is_file raises if access is denied)

    def get_result_name(self, kind: ResultKind) -> str | None:
        """Return the name of the scan's current result of this `kind`."""
        return self.prediction_name if kind == "prediction" else self.evidence_name

    def read_header(self) -> ScanHeader:
        """Read the scan's header, with the column roles that the project stores for it."""
        return read_header(self.path, self.orientation.columns)

    def check_prediction_complete(self) -> None:
        """Raise `LabelError` if the prediction is partial, and so must not be frozen."""
        if self.has_partial_prediction:
            raise LabelError(
                f"The preview has relabelled only part of {self.name}. Let it finish in the "
                "window, or train the project."
            )

    def matches_file(self, path: Path) -> bool:
        """Return whether the file `path` has this scan's content.

        A large file is read in full if its modification time has changed.
        """
        return compute_fingerprint(path) == self.fingerprint and self.checksum.matches_file(path)

    def verify_file(self) -> None:
        """Raise `ScanError` if the file is missing or changed, as labels index its points."""
        if not self.is_present:
            raise ScanError(
                f"{self.path} is missing. Put it back, relink it in the window, or remove it "
                "from the project with 'mpg remove'."
            )
        if not self.matches_file(self.path):
            raise ScanError(
                f"{self.path} has changed since it was added, so its labels would apply to the "
                "wrong points. Relink the original file, or remove the scan (in the window, or "
                "with 'mpg remove') and add this file as a new one."
            )


@dataclass(frozen=True)
class ProjectPaths:
    """The layout of a project directory, and access to the files in it."""

    root: Path

    @property
    def result_store(self) -> ResultStore:
        """The store of predictions and evidence."""
        return ResultStore(self.root / "predictions")

    @property
    def runs_directory(self) -> Path:
        """The directory of trained models and the training checkpoint."""
        return self.root / "runs"

    @property
    def checksums_directory(self) -> Path:
        """The directory of the scans' full-file checksums."""
        return self.root / "seals"

    @property
    def cache_root(self) -> Path:
        """The directory of all caches, which may be outside the project."""
        return get_project_cache_directory(self.root)

    def get_cache_directory(self, entry: ScanEntry) -> Path:
        """Return the cache directory of `entry`, whose name depends on its read options."""
        orientation = entry.orientation
        unit = orientation.metres_per_unit or "own"
        name = f"{entry.id}-{orientation.up_axis}-{unit}-v{CACHE_VERSION}"
        if orientation.columns:
            name += "-" + hashlib.sha256(",".join(orientation.columns).encode()).hexdigest()[:8]
        return self.cache_root / name

    def open_scan(self, entry: ScanEntry, listener: Listener = ignore_event) -> Scan:
        """Return the points of `entry`. Raises `ScanError` if its file is missing or changed.

        The first call decodes the whole file, so do not make it on the GUI thread.
        """
        entry.verify_file()
        directory = self.get_cache_directory(entry) / "points"
        scan = load_scan(entry.path, directory, orientation=entry.orientation, listener=listener)
        if len(scan) != entry.point_count:
            raise ScanError(
                f"{entry.path} has {len(scan):,} points, but its labels are for "
                f"{entry.point_count:,}. Restore a copy of the project."
            )
        entry.checksum.store_if_missing(entry.path)
        return scan

    def load_prediction(self, entry: ScanEntry) -> Result[Prediction] | None:
        """Return the memory-mapped prediction of `entry`, or None if it has none."""
        name = entry.prediction_name
        return self.result_store.load(Prediction, name, entry.point_count) if name else None

    def load_final_prediction(
        self, entry: ScanEntry, pin: Pin | None, scheme: Scheme
    ) -> FinalPrediction | None:
        """Return the prediction that `entry` shows: that of its `pin`, or else its latest."""
        if pin is None:
            return self.load_prediction(entry)
        pinned = self.result_store.load(Prediction, pin.result_name, entry.point_count)
        if pin.field is None:
            return pinned
        return ImportedPrediction(pinned, self.load_prediction(entry), scheme)

    def load_evidence(self, entry: ScanEntry) -> Result[Evidence] | None:
        """Return the memory-mapped evidence of `entry`, or None if it has none."""
        name = entry.evidence_name
        return self.result_store.load(Evidence, name, entry.point_count) if name else None


@dataclass(frozen=True, eq=False)
class ResultLease:
    """Keeps the results of `scans` from being deleted until it is garbage-collected."""

    scans: tuple[ScanEntry, ...]
    settings: Mapping[str, Any] = field(default_factory=dict)  # these name previous predictions


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The immutable state of a project. Its results stay on disk while it or a copy exists."""

    paths: ProjectPaths
    scheme: Scheme
    scans: tuple[ScanEntry, ...]
    labels: Mapping[int, Labels]  # by scan id
    settings: Mapping[str, Any]
    revision: int
    audits: tuple[Audit, ...]
    lease: ResultLease  # a separate object, so that copies made by `replace` share it
    # The revisions since which there have been only strokes and other edits that do not relabel.
    equivalent_revisions: frozenset[int] = frozenset()
    first_label_revisions: Mapping[int, int] = field(default_factory=dict)  # by labelled scan's id
    single_click_count: int = 0  # of the edits that are one click each

    @property
    def open_audit(self) -> Audit | None:
        """The audit in progress, if any."""
        return find_open_audit(self.audits)

    @property
    def calibration(self) -> Calibration:
        """The confidence calibration fitted to the audits, or the identity."""
        return Calibration.from_json(self.settings.get(CALIBRATION_KEY))

    @property
    def locked_class_ids(self) -> list[int]:
        """The classes whose points no relabelling and no edit may change."""
        return get_locked_ids(self.settings, self.scheme)

    def get_scan(self, scan_id: int) -> ScanEntry:
        """Return the entry of the scan `scan_id`, which must be in the snapshot."""
        return next(entry for entry in self.scans if entry.id == scan_id)

    def get_pin(self, scan_id: int) -> Pin | None:
        """Return the scan's pin, or None if it shows the latest prediction."""
        return get_pin(self.settings, scan_id)

    def load_final_prediction(self, entry: ScanEntry) -> FinalPrediction | None:
        """Return the prediction that is shown and exported where `entry` has no labels."""
        return self.paths.load_final_prediction(entry, self.get_pin(entry.id), self.scheme)

    def load_previous_prediction(self, entry: ScanEntry) -> Result[Prediction] | None:
        """Return the prediction that `entry` had before its last relabelling, if any."""
        name = get_previous_name(self.settings, entry.id)
        return self.paths.load_prediction(replace(entry, prediction_name=name))

    def without_calibration(self) -> "Snapshot":
        """Return a copy that reports uncalibrated confidence."""
        return replace(self, settings={**self.settings, CALIBRATION_KEY: None})

    def describe_stale_prediction(self, entry: ScanEntry) -> str | None:
        """Return a warning if the prediction of `entry` is absent, partial or outdated, or None."""
        if self.get_pin(entry.id):
            return None
        if entry.prediction_name is None:
            return f"{entry.name} has no prediction yet: only its own labels have a class."
        if entry.prediction_name.startswith(AMENDMENT_SEPARATOR):
            return f"Only part of {entry.name} has a prediction yet: the rest has no class."
        if entry.has_partial_prediction:
            return f"The preview has relabelled only part of {entry.name}."
        (provenance,) = self.paths.result_store.verify_result(entry.prediction_name).values()
        is_current = provenance.revision in {self.revision, *self.equivalent_revisions}
        if not (is_current or entry.is_done):
            return f"The prediction of {entry.name} is from before the last edit."
        return None

    def look_up_disputed(self, scan_id: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the model's (N,) class ids and confidences where they contradict what is shown.

        The id is `NO_CLASS` for the other `points`, and for those that are labelled or locked.
        """
        entry = self.get_scan(scan_id)
        shown = self.create_labeller(entry)(points)
        predicted = final_labelling(
            points, Labels(), self.paths.load_prediction(entry), self.scheme, self.calibration
        )
        is_disputed = (shown.class_id != predicted.class_id) & (shown.origin == Origin.NONE)
        is_disputed &= ~np.isin(shown.class_id, [NO_CLASS, *self.locked_class_ids])
        return predicted.class_id * is_disputed, predicted.confidence

    def create_labeller(self, entry: ScanEntry) -> Callable[[np.ndarray], "Labelling"]:
        """Return a function that computes `final_labelling` for point indices of `entry`."""
        return partial(
            final_labelling,
            labels=self.labels[entry.id],
            prediction=self.load_final_prediction(entry),
            scheme=self.scheme,
            calibration=self.calibration,
        )


@dataclass(frozen=True, eq=False)
class Labelling:
    """The final class, confidence and label origin of N points, as (N,) arrays."""

    class_id: np.ndarray  # `NO_CLASS` where there is neither a label nor a prediction
    confidence: np.ndarray  # float32; 1 for a manual label
    origin: np.ndarray  # `Origin.NONE` where the class is predicted


def final_labelling(
    points: np.ndarray,
    labels: Labels,
    prediction: FinalPrediction | None,
    scheme: Scheme,
    calibration: Calibration,
) -> Labelling:
    """Return the manual label of each of the indices `points`, or else its prediction.

    The viewer and the export both call this, so they always agree.
    """
    class_id, origin = labels.look_up(points)
    confidence = (class_id != NO_CLASS).astype(np.float32)
    if prediction is not None:
        predicted = scheme.resolve_ids(prediction.look_up(points, "class_id"))
        is_predicted = (class_id == NO_CLASS) & (predicted != NO_CLASS)
        class_id = np.where(is_predicted, predicted, class_id)
        calibrated = calibration(prediction.look_up(points, "confidence"))
        confidence = np.where(is_predicted, calibrated, confidence)
    return Labelling(class_id, confidence, origin)
