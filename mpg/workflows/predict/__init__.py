"""Predictions: the network's classes where they exist, corrected by the latest clicks."""

import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, Self

import numpy as np

from mpg.assist.calibration import estimate_confidence
from mpg.progress import Listener, Notice, Progress
from mpg.project import Evidence, Prediction, Result, ScanEntry, Snapshot
from mpg.project.results import DamagedResultError, Provenance, Span
from mpg.workflows.audit import fit_calibration
from mpg.workflows.events import Calibrated, ResultReady
from mpg.workflows.learning import BlockPreview, ProjectPreview
from mpg.workflows.predict.corrections import apply_evidence, keep_locked_classes
from mpg.workflows.predict.point_index import select_point_index
from mpg.workflows.predict.seams import SeamBlender
from mpg.workflows.predict.suggestions import SuggestionCollector
from mpg.workflows.requests import VisiblePoints
from mpg.workflows.settings import get_trained_revision

# Visible blocks are stored in batches that double in size: the first is early, and there are few.
FIRST_BATCH_VOXELS, MAX_BATCH_VOXELS = 600_000, 8_000_000
MAX_DEFERRED_BLOCKS = 12  # each keeps its files mapped until it is summarised


def update_predictions(
    preview: ProjectPreview,
    listener: Listener,
    collector: SuggestionCollector | None = None,
    get_visible_points: Callable[[], VisiblePoints | None] = lambda: None,
    *,
    defer_strokes: bool = False,
) -> None:
    """Recompute and store every stale prediction, passing each block to `collector`.

    Blocks that contain visible points go first. `get_visible_points` is called again after each
    block, because the view may move. With `defer_strokes`, later strokes alone do not make a
    prediction stale. Without it, a `Notice` names the scans whose pins hide the new predictions.
    """
    deferred = _list_deferred_revisions(preview.snapshot) if defer_strokes else set()
    _PredictionPass(preview, listener, collector, get_visible_points, deferred).run()
    if not defer_strokes:
        _report_pinned_scans(preview.snapshot, listener)


def _report_pinned_scans(snapshot: Snapshot, listener: Listener) -> None:
    """Emit a `Notice` if there are scans that show and export a pinned prediction."""
    if names := [entry.name for entry in snapshot.scans if snapshot.get_pin(entry.id)]:
        subject = f"{names[0]} and {len(names) - 1:,} more" if names[1:] else names[0]
        listener(
            Notice(
                f"Finish mode is on for {subject}, so the new prediction is neither shown nor "
                "exported there. To use it, leave Finish mode in the window (Ctrl+F)."
            )
        )


def _list_deferred_revisions(snapshot: Snapshot) -> set[int]:
    """Return the earlier revisions since which there has been no click and no training."""
    revisions, trained_revision = snapshot.equivalent_revisions, get_trained_revision(snapshot) or 0
    first_revision = trained_revision if trained_revision in revisions else 0
    return {revision for revision in revisions if first_revision <= revision < snapshot.revision}


def load_compatible_evidence(preview: ProjectPreview, entry: ScanEntry) -> Result[Evidence] | None:
    """Return the network's stored output for the scan, or None if its voxel index differs."""
    evidence = preview.snapshot.paths.load_evidence(entry)
    is_compatible = (
        evidence and evidence.provenance.index_name == preview.scans[entry.id].index_name
    )
    return evidence if is_compatible else None


def _compute_id_checksum(scan_ids: Iterable[int]) -> int:
    """Return the CRC-32 of the sorted `scan_ids`."""
    return zlib.crc32(np.array(sorted(scan_ids), "<u4").tobytes())


class _SourceChecksums(NamedTuple):
    """Identifies the labelled scans, because removing one does not change the revision."""

    readable: int  # of the labelled scans that could be prepared
    listed: int  # of all labelled scans

    @classmethod
    def from_preview(cls, preview: ProjectPreview, revision: int) -> Self:
        """Compute the checksums of those of the snapshot's scans that had labels at `revision`."""
        snapshot = preview.snapshot
        later_ids = {
            scan_id for scan_id, first in snapshot.first_label_revisions.items() if first > revision
        }
        listed_ids = {scan_id for scan_id, labels in snapshot.labels.items() if len(labels)}
        return cls(
            _compute_id_checksum(set(preview.labels) - later_ids),
            _compute_id_checksum(listed_ids - later_ids),
        )


class _PendingPrediction:
    """Accumulates one scan's next prediction, block by block."""

    def __init__(
        self,
        preview: ProjectPreview,
        entry: ScanEntry,
        needs_all_blocks: bool,
        get_sources: Callable[[int], _SourceChecksums],
        deferred_revisions: Collection[int],
    ) -> None:
        self._preview, self._scan_id = preview, entry.id
        snapshot, working_set = preview.snapshot, preview.scans[entry.id]
        evidence = load_compatible_evidence(preview, entry)
        self.evidence = evidence.values if evidence else None
        run_name = evidence.provenance.run_name if evidence else None
        self._stored = stored = snapshot.paths.load_prediction(entry)
        index = select_point_index(preview, entry.id, stored)
        self._store, self._index_path = snapshot.paths.result_store, index.path
        image_revision = preview.scans.image_revision
        if image_revision is None:
            image_revision = stored.provenance.image_revision if stored else 0
        checksum = get_sources(snapshot.revision).readable
        self._provenance = Provenance(
            index.name, snapshot.revision, run_name, checksum, image_revision
        )

        def is_valid(provenance: Provenance) -> bool:
            """Return whether a complete prediction with this `provenance` needs no update."""
            revision = provenance.revision
            return (
                (revision == snapshot.revision or revision in deferred_revisions)
                and provenance.index_name in index.equivalent_names
                and (provenance.run_name, provenance.image_revision) == (run_name, image_revision)
                # Either will do: reopening must change nothing, even if a scan's file is missing.
                and provenance.sources_checksum in get_sources(revision)
            )

        self.is_current = bool(
            stored and is_valid(stored.provenance) and not entry.has_partial_prediction
        )
        self.restored_name: str | None = None  # of the previous prediction, if undo made it valid
        if stored and stored.parts[-1].provenance.revision > snapshot.revision:
            with suppress(DamagedResultError):
                previous = snapshot.load_previous_prediction(entry)
                if previous and is_valid(previous.provenance):
                    self.is_current, self.restored_name = True, previous.name
        blocks = {
            (files.voxel_slice.start, files.voxel_slice.stop): files for files in working_set.blocks
        }
        self.pending_blocks = {} if self.is_current and not needs_all_blocks else blocks
        self._spans, self._unstored_spans = list(blocks), set(blocks)
        self.voxel_count = working_set.voxel_count
        self._values = Prediction(
            np.empty(self.voxel_count, np.uint16), np.empty(self.voxel_count, np.float16)
        )

    def predict_block(self, span: Span) -> BlockPreview:
        """Predict the pending block whose own voxels are the index range `span`."""
        block_preview = self._preview.predict_block(self._scan_id, self.pending_blocks.pop(span))
        if not self.is_current:
            _fill_prediction(
                self._values, self._scan_id, block_preview, self._preview, self.evidence
            )
            if self._stored:
                values = self._values[block_preview.voxel_slice]
                keep_locked_classes(values, self._stored, block_preview, self._preview.snapshot)
        return block_preview

    def find_visible_blocks(self, visible: VisiblePoints) -> Iterator[tuple[float, Span]]:
        """Yield the total priority and the span of each visible block that is not yet stored."""
        if not self.is_current:
            working_set = self._preview.scans[self._scan_id]
            voxels = working_set.voxel_of_point[visible.point_indices[self._scan_id]]
            priorities = visible.priorities[self._scan_id] * (voxels >= 0)
            totals = np.bincount(working_set.find_block_indices(voxels), priorities)
            for priority, span in zip(totals.tolist(), self._spans):
                if priority and span in self._unstored_spans:
                    yield priority, span

    def store_blocks(self, spans: list[Span]) -> str:
        """Store the blocks `spans`, or the whole scan if it is complete. Return the result name."""
        if not self.pending_blocks:
            self.is_current = True
            return self._store.add_result(self._values, self._provenance, self._index_path)
        blocks = {span: self._values[slice(*span)] for span in spans}
        self._unstored_spans -= blocks.keys()
        self._stored = self._store.amend_result(
            self._stored, blocks, self._provenance, self._index_path
        )
        return self._stored.name


class _PredictionPass:
    """Predicts all scans in order, except that visible blocks go first."""

    def __init__(
        self,
        preview: ProjectPreview,
        listener: Listener,
        collector: SuggestionCollector | None,
        get_visible_points: Callable[[], VisiblePoints | None],
        deferred_revisions: Collection[int],
    ) -> None:
        self._deferred_revisions = deferred_revisions
        self._preview, self._listener, self._collector = preview, listener, collector
        self._get_visible_points = get_visible_points
        self._entries = {entry.id: entry for entry in preview.snapshot.scans}
        self._remaining_ids = dict.fromkeys(
            scan_id for scan_id in preview.scans.entries if not self._entries[scan_id].is_done
        )
        self._pending: dict[int, _PendingPrediction] = {}
        self._get_sources = cache(partial(_SourceChecksums.from_preview, preview))
        self._restored_ids: set[int] = set()  # the seams of their predictions are blended already
        self._last_visible: VisiblePoints | None = None
        self._total_points = sum(
            self._entries[scan_id].point_count for scan_id in self._remaining_ids
        )
        self._done_points = 0.0
        self._seams = SeamBlender(preview)
        self._deferred_blocks: deque[tuple[int, BlockPreview, Evidence | None]] = deque()

    def run(self) -> None:
        """Predict and store every remaining scan, then refit the calibration to the audits."""
        for scan_id in list(self._remaining_ids):
            self._predict_visible_blocks()
            pending = self._get_pending_prediction(scan_id)
            while pending.pending_blocks:
                self._summarise_blocks(remaining_count=0)
                self._predict_block(scan_id, next(iter(pending.pending_blocks)))
                self._predict_visible_blocks()
            self._store_blocks(scan_id, [])
            del self._remaining_ids[scan_id], self._pending[scan_id]
        self._summarise_blocks(remaining_count=0)
        self._blend_seams()
        self._done_points = self._total_points
        self._report_progress()
        snapshot = replace(self._preview.snapshot, scans=tuple(self._entries.values()))
        if snapshot.audits and not snapshot.open_audit:
            with suppress(DamagedResultError):  # a result that the project has just rejected
                self._listener(Calibrated(fit_calibration(snapshot)))

    def _summarise_blocks(self, remaining_count: int) -> None:
        """Pass all but the last `remaining_count` blocks to the seams and the suggestions.

        This is deferred, so that the first visible blocks are stored without waiting for it.
        """
        while len(self._deferred_blocks) > remaining_count:
            self._report_progress()
            scan_id, block_preview, evidence = self._deferred_blocks.popleft()
            self._seams.add_block(scan_id, block_preview)
            if self._collector is not None:
                self._collector.add_block(scan_id, block_preview, evidence)

    def _blend_seams(self) -> None:
        """Cross-fade the cuts of this pass's predictions. It comes last, so no click awaits it."""
        for old_entry in self._preview.snapshot.scans:
            entry = self._entries[old_entry.id]
            if entry is not old_entry and entry.id not in self._restored_ids:
                with suppress(DamagedResultError):  # a result that the project has just rejected
                    if name := self._seams.store_blended_prediction(entry, self._report_progress):
                        self._emit_prediction(entry.id, name)

    def _predict_visible_blocks(self) -> None:
        """Predict and store the visible blocks by priority, restarting if the view changes."""
        while (
            visible := self._get_visible_points()
        ) is not None and visible is not self._last_visible:
            self._last_visible, batch_limit = visible, FIRST_BATCH_VOXELS
            scan_ids = [
                scan_id for scan_id in visible.point_indices if scan_id in self._remaining_ids
            ]
            queue = sorted(
                (priority, span, scan_id)
                for scan_id in scan_ids
                for priority, span in self._get_pending_prediction(scan_id).find_visible_blocks(
                    visible
                )
            )
            while queue and visible is self._get_visible_points():
                batch: dict[int, list[Span]] = {}
                voxel_count = 0
                while queue and voxel_count < batch_limit:
                    _, span, scan_id = queue.pop()
                    self._predict_block(scan_id, span)
                    batch.setdefault(scan_id, []).append(span)
                    voxel_count += span[1] - span[0]
                for scan_id, spans in batch.items():
                    self._store_blocks(scan_id, spans)
                batch_limit = min(2 * batch_limit, MAX_BATCH_VOXELS)

    def _get_pending_prediction(self, scan_id: int) -> _PendingPrediction:
        """Return the scan's pending prediction, creating it on first use."""
        if scan_id not in self._pending:
            entry = self._entries[scan_id]
            needs_all_blocks = self._collector is not None
            pending = self._pending[scan_id] = _PendingPrediction(
                self._preview, entry, needs_all_blocks, self._get_sources, self._deferred_revisions
            )
            if pending.restored_name:
                self._restored_ids.add(scan_id)
                self._emit_prediction(scan_id, pending.restored_name)
        return self._pending[scan_id]

    def _predict_block(self, scan_id: int, span: Span) -> None:
        """Predict one block if it is still pending, and count its points as done."""
        pending = self._pending[scan_id]
        if span in pending.pending_blocks:
            self._summarise_blocks(remaining_count=MAX_DEFERRED_BLOCKS)
            self._report_progress()
            self._deferred_blocks.append((scan_id, pending.predict_block(span), pending.evidence))
            point_count = self._entries[scan_id].point_count
            self._done_points += point_count * (span[1] - span[0]) / pending.voxel_count

    def _store_blocks(self, scan_id: int, spans: list[Span]) -> None:
        """Store these blocks and emit `ResultReady`, unless the stored prediction is current."""
        if not self._pending[scan_id].is_current:
            self._emit_prediction(scan_id, self._pending[scan_id].store_blocks(spans))

    def _emit_prediction(self, scan_id: int, name: str) -> None:
        """Record the stored prediction `name` as the scan's, and emit `ResultReady`."""
        self._entries[scan_id] = replace(self._entries[scan_id], prediction_name=name)
        self._listener(ResultReady(scan_id, "prediction", name))

    def _report_progress(self) -> None:
        """Emit a `Progress` event, measured in points. The listener may cancel the pass here."""
        self._listener(Progress("Labelling the scans", self._done_points, self._total_points))


def _fill_prediction(
    prediction: Prediction,
    scan_id: int,
    block_preview: BlockPreview,
    preview: ProjectPreview,
    evidence: Evidence | None,
) -> None:
    """Write one block's classes and confidences into `prediction`, in place.

    The network's `evidence` overrides the preview unless later clicks contradict it, and the user's
    labels override both.
    """
    probabilities, voxel_slice = block_preview.probabilities, block_preview.voxel_slice
    patch_indices = block_preview.owned_patch_indices
    class_id, confidence = prediction.class_id[voxel_slice], prediction.confidence[voxel_slice]
    class_id[:] = preview.class_ids[probabilities.argmax(axis=1)].take(patch_indices)
    confidence[:] = estimate_confidence(probabilities).astype(np.float16).take(patch_indices)
    can_sharpen = (
        block_preview.image_features is not None
        and preview.get_classifier(scan_id).can_sharpen_borders
    )
    if evidence is None and can_sharpen:
        voxels, border_probabilities = preview.sharpen_borders(scan_id, block_preview)
        class_id[voxels] = preview.class_ids[border_probabilities.argmax(axis=1)]
        confidence[voxels] = estimate_confidence(border_probabilities)
    if evidence is not None:
        apply_evidence(prediction[voxel_slice], evidence, block_preview, preview)
    voxels, classes = block_preview.get_label_overrides()
    class_id[voxels] = preview.class_ids[classes]
