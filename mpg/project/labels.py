"""Manual labels on a scan's source points."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, Self

import numpy as np

from mpg.arrays import Columns
from mpg.errors import LabelError
from mpg.project.classes import NO_CLASS, Scheme

EXAMPLES_PER_STROKE = 24
LABELS_PER_CHUNK = 1_000_000  # for counting, which holds the GIL


class Origin(IntEnum):
    """The way in which a point was labelled. The values are stored in projects and exports."""

    NONE = 0
    CLICK = 1
    STROKE = 2  # brush, lasso or fill
    ACCEPTED = 3  # a prediction that the user accepted
    IMPORTED = 4
    PROTECTED = 5  # imported, and not editable with the labelling tools


PAINTED_ORIGINS = (Origin.STROKE, Origin.ACCEPTED)
# Only examples have this origin: a click that a stroke has since covered. The preview still learns
# from it as a click, but it is never held out, because the network learns from the whole stroke.
PAINTED_CLICK_ORIGIN = 255


@dataclass(frozen=True, eq=False)
class Stroke:
    """Assigns one class to some points of one scan. `NO_CLASS` erases their labels."""

    scan_id: int
    point_indices: np.ndarray  # source indices; kept as a copy, ascending and without repeats
    class_id: int
    origin: Origin

    def __post_init__(self) -> None:
        raw_indices = np.asarray(self.point_indices).ravel()
        points = raw_indices.astype(np.uint32)
        if raw_indices.dtype == bool or np.any(points != raw_indices):
            raise LabelError("point_indices must be integer indices into the file, from 0 up.")
        if np.any(points[1:] <= points[:-1]):
            points.sort()
            points = points[np.append(True, points[1:] != points[:-1])]
        object.__setattr__(self, "point_indices", points)

    @cached_property
    def example_indices(self) -> np.ndarray:
        """The points to train on: all clicks, but a sample of a stroke, which would dominate."""
        if self.origin == Origin.CLICK or len(self.point_indices) <= EXAMPLES_PER_STROKE:
            return self.point_indices
        example_count = max(EXAMPLES_PER_STROKE, round(len(self.point_indices) ** 0.5 / 4))
        return np.random.default_rng(0).choice(self.point_indices, example_count, replace=False)


@dataclass(frozen=True, eq=False)
class Labels(Columns):
    """One scan's labelled points, in ascending order. Immutable, so threads can share it."""

    point_indices: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint32))
    class_id: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint16))
    origin: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))

    @classmethod
    def from_strokes(cls, strokes: Sequence[Stroke], scheme: Scheme) -> Self:
        """Return the labels from applying `strokes` in order. Erased points have `NO_CLASS`."""
        sizes = [len(stroke.point_indices) for stroke in strokes]
        class_ids = scheme.resolve_ids(np.array([stroke.class_id for stroke in strokes], np.uint16))
        origins = np.array([stroke.origin for stroke in strokes], np.uint8)
        points = np.concatenate(
            [np.empty(0, np.uint32), *(stroke.point_indices for stroke in strokes)]
        )
        if len(strokes) == 1:  # Unlike `repeat`, `full` releases the GIL.
            return cls(points, np.full(sizes, class_ids[0]), np.full(sizes, origins[0]))
        labels = cls(points, class_ids.repeat(sizes), origins.repeat(sizes))
        order = np.argsort(points, kind="stable")  # merges sorted runs in linear time
        is_last_for_point = np.diff(points[order], append=np.uint32(2**32 - 1)) != 0
        return labels[order[is_last_for_point]]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as bytes, as the arrays of thousands of scans would hold the GIL for 0.25 s."""
        return _unpickle_labels, (
            self.point_indices.tobytes(),
            self.class_id.tobytes(),
            self.origin.tobytes(),
        )

    @cached_property
    def clicks(self) -> Self:
        """The labels whose origin is `Origin.CLICK`."""
        return self[np.flatnonzero(self.origin == int(Origin.CLICK))]

    @cached_property
    def class_counts(self) -> Counter[int]:
        """The number of labels of each class id that has any."""
        counts = Counter[int]()
        for start in range(0, len(self), LABELS_PER_CHUNK):
            chunk_counts = np.bincount(self.class_id[start : start + LABELS_PER_CHUNK])
            counts += Counter(dict(enumerate(chunk_counts.tolist())))
        return counts

    def with_changes(self, changes: "Labels") -> "Labels":
        """Return a copy with `changes` applied. A change to `NO_CLASS` erases the label."""
        if not len(changes):
            return self
        start = self.point_indices.searchsorted(changes.point_indices[0])
        stop = self.point_indices.searchsorted(changes.point_indices[-1], side="right")
        overlap = self[start:stop]  # the rest is only copied, which keeps a click fast
        is_kept = np.ones(len(overlap), bool)
        is_kept[_find_common_rows(overlap.point_indices, changes.point_indices)] = False
        merged = Labels.concatenate([overlap[is_kept], changes[changes.class_id != NO_CLASS]])
        merged = merged[np.argsort(merged.point_indices, kind="stable")]
        return Labels.concatenate([self[:start], merged, self[stop:]])

    def look_up(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the class ids and origins of the indices `points`; both are 0 if unlabelled."""
        if not len(self):
            return np.zeros(np.shape(points), np.uint16), np.zeros(np.shape(points), np.uint8)
        rows, is_found = _search_sorted(self.point_indices, np.asarray(points, np.uint32))
        return self.class_id[rows] * is_found, self.origin[rows] * is_found


@dataclass(frozen=True, eq=False)
class SampledPoints:
    """The points of one scan that its strokes selected as examples, even if since relabelled."""

    # Both are ascending and without repeats. The second is the subset that clicks selected.
    point_indices: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint32))
    clicked_indices: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint32))

    def with_strokes(self, strokes: Sequence[Stroke]) -> "SampledPoints":
        """Add the `example_indices` of `strokes`, without sorting the earlier points again."""
        strokes = [stroke for stroke in strokes if stroke.class_id != NO_CLASS]
        clicks = [stroke for stroke in strokes if stroke.origin == Origin.CLICK]
        return SampledPoints(
            _insert_example_indices(self.point_indices, strokes),
            _insert_example_indices(self.clicked_indices, clicks),
        )

    def select_examples(self, labels: Labels) -> Labels:
        """Return those of `labels` that are on a sampled point, marking the painted clicks."""
        examples = labels[_find_common_rows(labels.point_indices, self.point_indices)]
        origins = examples.origin.copy()
        rows = _find_common_rows(examples.point_indices, self.clicked_indices)
        is_painted = np.isin(origins[rows], PAINTED_ORIGINS)
        origins[rows] = np.where(is_painted, PAINTED_CLICK_ORIGIN, origins[rows])
        return Labels(examples.point_indices, examples.class_id, origins)


def _insert_example_indices(known: np.ndarray, strokes: Sequence[Stroke]) -> np.ndarray:
    """Return the sorted union of the sorted indices `known` and the examples of `strokes`."""
    points = np.unique(np.concatenate([known[:0], *(stroke.example_indices for stroke in strokes)]))
    points = np.delete(points, _find_common_rows(points, known))
    return np.insert(known, known.searchsorted(points), points)


def replay_strokes(points: np.ndarray, strokes: Sequence[Stroke], scheme: Scheme) -> Labels:
    """Return the labels that `strokes` give the sorted indices `points`, or `NO_CLASS`."""
    class_id, origin = np.zeros(len(points), np.uint16), np.zeros(len(points), np.uint8)
    for stroke in strokes if len(points) else ():
        if (
            len(stroke.point_indices)
            and stroke.point_indices[0] <= points[-1]
            and points[0] <= stroke.point_indices[-1]
        ):
            rows = _find_common_rows(points, stroke.point_indices)
            class_id[rows], origin[rows] = stroke.class_id, stroke.origin
    return Labels(points, scheme.resolve_ids(class_id), origin)


def _unpickle_labels(*columns: bytes) -> Labels:
    """Rebuild `Labels` from the bytes of its three columns."""
    return Labels(*map(np.frombuffer, map(bytearray, columns), (np.uint32, np.uint16, np.uint8)))


def _find_common_rows(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the positions in `points` of the values that are in `others`. Both are sorted."""
    if len(points) <= len(others):
        return np.flatnonzero(_search_sorted(others, points)[1])
    rows, is_found = _search_sorted(points, others)
    return rows[is_found]


def _search_sorted(sorted_values: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's position in `sorted_values`, and whether it is present there."""
    rows = np.minimum(sorted_values.searchsorted(queries), len(sorted_values) - 1)
    return rows, sorted_values[rows] == queries
