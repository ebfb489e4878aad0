"""The strokes of one scan, with the labels and training examples that result from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from mpg.project.classes import NO_CLASS, Scheme
from mpg.project.labels import Labels, SampledPoints, Stroke, replay_strokes


@dataclass(frozen=True, eq=False)
class ScanLabels:
    """Holds one scan's state after some edits. Immutable, so any thread can derive the next."""

    strokes: tuple[Stroke, ...] = ()  # in the order in which they were applied
    labels: Labels = field(default_factory=Labels)
    examples: Labels = field(default_factory=Labels)  # the labels that the preview learns from
    sampled_points: SampledPoints = field(default_factory=SampledPoints)

    @classmethod
    def from_strokes(cls, strokes: Sequence[Stroke], scheme: Scheme) -> Self:
        """Return the state after all `strokes`."""
        labels = Labels.from_strokes(strokes, scheme)
        return cls._from_labels(strokes, labels[labels.class_id != NO_CLASS])

    @classmethod
    def _from_labels(cls, strokes: Sequence[Stroke], labels: Labels) -> Self:
        """Return the state with these `labels`, selecting its examples from them."""
        sampled_points = SampledPoints().with_strokes(strokes)
        return cls(tuple(strokes), labels, sampled_points.select_examples(labels), sampled_points)

    def with_strokes(self, strokes: Sequence[Stroke], scheme: Scheme) -> "ScanLabels":
        """Return the state after further `strokes`, without reading the earlier ones."""
        sampled_points = self.sampled_points.with_strokes(strokes)
        changes = Labels.from_strokes(strokes, scheme)
        return ScanLabels(
            self.strokes + tuple(strokes),
            self.labels.with_changes(changes),
            self.examples.with_changes(sampled_points.select_examples(changes)),
            sampled_points,
        )

    def without_last_strokes(self, stroke_count: int, scheme: Scheme) -> Self:
        """Return the state before the last `stroke_count` strokes, replaying only their points."""
        kept, removed = self.strokes[:-stroke_count], self.strokes[-stroke_count:]
        changes = replay_strokes(Labels.from_strokes(removed, scheme).point_indices, kept, scheme)
        return self._from_labels(kept, self.labels.with_changes(changes))

    def with_scheme(self, scheme: Scheme, remapped_ids: set[int]) -> Self:
        """Return the state under `scheme`, which merges, removes or restores `remapped_ids`."""
        is_affected = any(stroke.class_id in remapped_ids for stroke in self.strokes)
        return self.from_strokes(self.strokes, scheme) if is_affected else self
