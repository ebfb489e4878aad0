"""Sampling audit questions, and comparing their answers with the current labelling."""

from collections.abc import Iterator, Sequence

import numpy as np

from mpg.assist.audit_statistics import AuditAnswers, allocate_sample_sizes
from mpg.assist.calibration import fit_correction
from mpg.errors import LabelError
from mpg.progress import Listener, Progress, ignore_event
from mpg.project import NO_CLASS, Audit, Calibration, Labelling, Origin, ScanEntry, Snapshot
from mpg.project.audits import (
    DEFAULT_QUESTION_COUNT,
    MAX_QUESTION_COUNT,
    QUESTION_DTYPE,
    UNANSWERED,
)
from mpg.project.calibration import compute_log_odds

CHUNK_POINT_COUNT = 1_000_000
NOT_SAMPLED = -1


def draw_audit(
    snapshot: Snapshot,
    count: int = DEFAULT_QUESTION_COUNT,
    seed: int = 0,
    listener: Listener = ignore_event,
) -> Audit:
    """Sample `count` points, stratified by their current class, for `Project.begin_audit`.

    Every usable point can be sampled, painted points included, except clicks, whose markers show
    their class. Raises LabelError if `count` is out of range or a scan has no prediction.
    """
    if not 0 < count <= MAX_QUESTION_COUNT:
        raise LabelError(f"count must be from 1 to {MAX_QUESTION_COUNT:,} questions; got {count}.")
    if not snapshot.scans:
        raise LabelError("There is nothing to audit yet. Add a scan and label some points.")
    for entry in snapshot.scans:
        entry.verify_file()
        if entry.prediction_name is None and not snapshot.get_pin(entry.id):
            raise LabelError(
                f"{entry.name} has no prediction to audit. Click points of two classes and let "
                "the preview finish, or train the project."
            )
        entry.check_prediction_complete()
    chunks = [(entry, chunk) for entry in snapshot.scans for chunk in split_point_ranges(entry)]
    counts = np.zeros((len(chunks), snapshot.scheme.last_id + 1), np.int64)  # by chunk and class
    for chunk_index, (entry, chunk) in enumerate(chunks):
        strata, _ = _compute_strata(snapshot, entry, chunk)
        counts[chunk_index] = np.bincount(strata[strata != NOT_SAMPLED], minlength=counts.shape[1])
        listener(Progress("Counting the classes", chunk_index + 1, len(chunks)))
    if not counts.any():
        raise LabelError("Every point is clicked already, so there is nothing to audit.")

    # A rank is a point's position among all points of its class, counted across the chunks.
    rng = np.random.default_rng([seed, len(snapshot.audits)])
    class_sizes = counts.sum(axis=0)
    sample_sizes = allocate_sample_sizes(class_sizes, count)
    ranks_by_class = {
        class_id: rng.choice(class_sizes[class_id], sample_sizes[class_id], replace=False)
        for class_id in np.flatnonzero(class_sizes)
    }
    first_ranks = counts.cumsum(axis=0) - counts
    records = []
    for chunk_index, (entry, chunk) in enumerate(chunks):
        offsets_by_class = {}
        for class_id, ranks in ranks_by_class.items():
            offsets = ranks - first_ranks[chunk_index, class_id]
            is_in_chunk = (offsets >= 0) & (offsets < counts[chunk_index, class_id])
            offsets_by_class[class_id] = offsets[is_in_chunk]
        if any(map(len, offsets_by_class.values())):
            strata, confidence = _compute_strata(snapshot, entry, chunk)
            for class_id, offsets in offsets_by_class.items():
                for row in np.flatnonzero(strata == class_id)[offsets]:
                    weight = class_sizes[class_id] / sample_sizes[class_id]
                    records.append(
                        (entry.id, chunk[row], class_id, confidence[row], weight, UNANSWERED, 0)
                    )
        listener(Progress("Drawing the questions", chunk_index + 1, len(chunks)))
    questions = np.array(records, QUESTION_DTYPE)[rng.permutation(len(records))]
    return Audit(questions, tuple(entry.id for entry in snapshot.scans), seed)


def split_point_ranges(entry: ScanEntry, stride: int = 1) -> Iterator[range]:
    """Yield every `stride`-th point index of a scan, in ranges of `CHUNK_POINT_COUNT` at most."""
    for start in range(0, entry.point_count, CHUNK_POINT_COUNT * stride):
        yield range(start, min(start + CHUNK_POINT_COUNT * stride, entry.point_count), stride)


def range_to_array(points: range) -> np.ndarray:
    """Convert a range of point indices to an array."""
    return np.arange(points.start, points.stop, points.step)


def get_usable_audits(snapshot: Snapshot) -> list[Audit]:
    """Return the ended audits whose answers could choose among all the current classes."""
    newest_id = max((label_class.id for label_class in snapshot.scheme), default=NO_CLASS)
    return [
        audit for audit in snapshot.audits if (audit.last_class_id or NO_CLASS) >= newest_id > 0
    ]


def get_answered_questions(snapshot: Snapshot, audits: Sequence[Audit]) -> np.ndarray:
    """Return the questions on current scans that were answered with a class, in current ids.

    The weights are scaled so that each audit counts in proportion to its number of questions.
    """
    parts = [np.empty(0, QUESTION_DTYPE)]
    for audit in audits:
        questions, resolve_ids = audit.questions.copy(), snapshot.scheme.resolve_ids
        questions["weight"] *= len(questions) / questions["weight"].sum()
        questions["answer"] = resolve_ids(questions["answer"].clip(NO_CLASS))
        questions["class_id"] = resolve_ids(questions["class_id"])
        is_in_project = np.isin(questions["scan_id"], list(snapshot.labels))
        parts.append(questions[is_in_project & (questions["answer"] != NO_CLASS)])
    return np.concatenate(parts)


def get_original_answers(questions: np.ndarray) -> AuditAnswers:
    """Pair the answers with the classes and confidences from when `questions` were sampled."""
    return AuditAnswers(
        *(questions[name] for name in ("class_id", "answer", "confidence", "weight"))
    )


def get_question_labelling(snapshot: Snapshot, questions: np.ndarray) -> Labelling:
    """Return the current class, confidence and origin of each question's point."""
    dtypes = (np.uint16, np.float32, np.uint8)
    labelling = Labelling(*(np.zeros(len(questions), dtype) for dtype in dtypes))
    scan_ids = set(questions["scan_id"].tolist())
    for entry in snapshot.scans:
        if entry.id in scan_ids:
            rows = np.flatnonzero(questions["scan_id"] == entry.id)
            scan_labelling = snapshot.create_labeller(entry)(questions["point"][rows])
            for name, values in vars(scan_labelling).items():
                getattr(labelling, name)[rows] = values
    return labelling


def fit_calibration(snapshot: Snapshot) -> Calibration:
    """Calibrate the predictions' confidence on the audit answers at points without a label."""
    questions = get_answered_questions(snapshot, get_usable_audits(snapshot))
    labelling = get_question_labelling(snapshot.without_calibration(), questions)
    rows = np.flatnonzero((labelling.origin == Origin.NONE) & (labelling.class_id != NO_CLASS))
    if not len(rows):
        return Calibration()
    is_correct, weight = (
        (labelling.class_id == questions["answer"])[rows],
        questions["weight"][rows],
    )
    return Calibration(
        *fit_correction(compute_log_odds(labelling.confidence[rows]), is_correct, weight), len(rows)
    )


def _compute_strata(
    snapshot: Snapshot, entry: ScanEntry, chunk: range
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N,) class ids and confidences of `chunk`, with `NOT_SAMPLED` if ineligible."""
    labelling = snapshot.create_labeller(entry)(range_to_array(chunk))
    prediction = snapshot.paths.load_prediction(entry)
    assert prediction is not None
    is_eligible = prediction.voxel_of_point[chunk.start : chunk.stop] >= 0
    is_eligible &= labelling.origin != Origin.CLICK
    strata = np.where(is_eligible, labelling.class_id.astype(np.int32), NOT_SAMPLED)
    return strata, labelling.confidence
