"""Suggested clicks, and existing clicks that are probably label noise."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from mpg.assist.calibration import estimate_confidence
from mpg.assist.suggestions import CANDIDATE_POOL_SIZE, Candidates, select_candidates
from mpg.errors import LabelError
from mpg.method.review_score import compute_review_score
from mpg.progress import Listener, ignore_event
from mpg.project import Evidence, Origin, Snapshot
from mpg.project.calibration import HIGH_CONFIDENCE
from mpg.tables import write_csv
from mpg.workflows.click_io import get_file_coordinates, get_unique_scan_names
from mpg.workflows.events import Suggested, Suggestion, SuspectClick
from mpg.workflows.learning import BlockPreview, ProjectPreview
from mpg.workflows.learning.preparation import MAX_OPEN_SCANS

MAX_SUGGESTIONS = CANDIDATE_POOL_SIZE // 2  # each is compared with every candidate
SUSPECT_RELIABILITY_THRESHOLD = 0.25  # a click with a lower label reliability is reported


def check_suggestion_count(count: int) -> None:
    """Raise `LabelError` if `count` exceeds `MAX_SUGGESTIONS`."""
    if count > MAX_SUGGESTIONS:
        raise LabelError(
            f"Cannot make {count:,} suggestions. "
            f"Ask for at most {MAX_SUGGESTIONS:,} suggestions at a time."
        )


class SuggestionCollector:
    """Samples candidate patches from each predicted block, and selects `count` suggestions."""

    def __init__(self, preview: ProjectPreview, count: int) -> None:
        check_suggestion_count(count)
        self._preview, self._count = preview, count
        self._candidates: list[Candidates] = []
        self._uncertain_counts: Counter[int] = Counter()
        self._total_points = sum(
            entry.point_count for entry in preview.scans.entries.values() if not entry.is_done
        )

    def add_block(
        self, scan_id: int, block_preview: BlockPreview, evidence: Evidence | None = None
    ) -> None:
        """Sample the block's unlabelled patches, and count its uncertain voxels.

        With the scan's `evidence`, the sample favours the patches that need review.
        """
        preview, patches, block = self._preview, block_preview.patches, block_preview.block
        points = block.point_indices[patches.central_voxels]
        is_own = block.is_own[patches.central_voxels]
        origins = preview.snapshot.labels[scan_id].look_up(points)[1]
        is_eligible = is_own & (origins == Origin.NONE)
        is_eligible[patches.patch_of_voxel[block_preview.labelled_voxels]] = False
        voxel_count = block_preview.voxel_slice.stop - block_preview.voxel_slice.start
        project_fraction = voxel_count / preview.scans[scan_id].voxel_count
        project_fraction *= preview.scans.entries[scan_id].point_count / self._total_points
        classifier = preview.get_classifier(scan_id)
        candidates = Candidates.from_block(
            scan_id,
            patches,
            points,
            is_eligible,
            block_preview.probabilities,
            classifier.class_fractions,
            block_preview.image_embeddings,
            classifier.image_head.blend_weight if classifier.image_head else 0,
            count=CANDIDATE_POOL_SIZE * project_fraction,
            review_scores=None if evidence is None else _score_patches(block_preview, evidence),
        )
        self._candidates.append(candidates)
        is_uncertain = is_own & (estimate_confidence(block_preview.probabilities) < HIGH_CONFIDENCE)
        self._uncertain_counts[scan_id] += int(patches.voxel_counts[is_uncertain].sum())

    def create_event(self, listener: Listener = ignore_event) -> Suggested:
        """Return the suggestions, the suspect clicks and each scan's uncertain fraction."""
        scans = self._preview.scans
        uncertain_fractions = {
            scan_id: min(1, count / scans[scan_id].voxel_count)
            for scan_id, count in self._uncertain_counts.items()
        }
        revision = self._preview.snapshot.revision
        return Suggested(
            revision,
            self._select_suggestions(listener),
            self._find_suspect_clicks(),
            uncertain_fractions,
        )

    def _select_suggestions(self, listener: Listener) -> tuple[Suggestion, ...]:
        """Return the most informative of the collected candidates, best first."""
        if not self._candidates:
            return ()
        candidates = Candidates.concatenate(self._candidates)
        examples, embeddings = self._preview.examples, self._preview.get_example_embeddings()
        selected = select_candidates(
            candidates, examples.raw_features, embeddings, self._count, listener
        )
        top_class_ids = self._preview.class_ids[selected.top_classes]
        rows = zip(
            *(
                array.tolist()
                for array in (selected.scan_id, selected.point, selected.normal, top_class_ids)
            )
        )
        return tuple(
            Suggestion(scan_id, point, tuple(normal), tuple(ids))
            for scan_id, point, normal, ids in rows
        )

    def _find_suspect_clicks(self) -> tuple[SuspectClick, ...]:
        """Return the clicks with a low label reliability, least reliable first."""
        preview, examples = self._preview, self._preview.examples
        predicted_ids = preview.class_ids[examples.out_of_fold_votes.argmax(axis=1)].tolist()
        labelled = [
            (scan_id, point, class_id)
            for scan_id, labels in preview.labels.items()
            for point, class_id in zip(labels.point_indices.tolist(), labels.class_id.tolist())
        ]
        reliability = np.where(examples.is_click, examples.label_reliability, 1)[: len(labelled)]
        suspect_rows = np.argsort(reliability)[
            : np.sum(reliability < SUSPECT_RELIABILITY_THRESHOLD)
        ]
        rows: list[int] = suspect_rows.tolist()
        return tuple(SuspectClick(*labelled[row], predicted_ids[row]) for row in rows)


def _score_patches(block_preview: BlockPreview, evidence: Evidence) -> np.ndarray:
    """Return the (P,) review score at each patch's central voxel.

    A patch in the halo takes that of the block's next own voxel.
    """
    own_ranks = np.flatnonzero(block_preview.block.is_own).searchsorted(
        block_preview.patches.central_voxels
    )

    def get_field(name: str) -> np.ndarray:
        """Return the (P,) values of the field `name`."""
        return getattr(evidence, name)[block_preview.voxel_slice].take(own_ranks, mode="clip")

    return compute_review_score(get_field("class_id"), get_field("confidence"), get_field)


def write_suggestions(path: Path, suggestions: Sequence[Suggestion], snapshot: Snapshot) -> None:
    """Write `suggestions` as CSV. With a `class` column added, it is a valid clicks file."""
    scheme, names, rows = snapshot.scheme, get_unique_scan_names(snapshot.scans), []
    entries = {entry.id: entry for entry in snapshot.scans}
    open_scan = lru_cache(MAX_OPEN_SCANS)(snapshot.paths.open_scan)
    for suggestion in suggestions:
        scan = open_scan(entries[suggestion.scan_id])
        (xyz,) = get_file_coordinates(scan, np.array([suggestion.point_index]))
        class_names = [scheme[class_id].name for class_id in suggestion.candidate_class_ids]
        rows.append([names[suggestion.scan_id], *xyz, *class_names])
    write_csv(path, ["scan", "x", "y", "z", "first_guess", "second_guess"], rows)
