"""The scores of an evaluation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from mpg.atomic import write_atomically
from mpg.project import NO_CLASS, Scheme


@dataclass(frozen=True)
class Score:
    """Holds IoU and accuracy in percent, pooled over all points that have a true class."""

    iou: dict[int, float]  # by code
    miou: float
    accuracy: float

    @classmethod
    def from_class_ids(cls, truth: np.ndarray, predicted: np.ndarray, scheme: Scheme) -> Self:
        """Score (N,) `predicted` class ids against (N,) `truth`, ignoring `NO_CLASS` in `truth`.

        IoU is TP / (TP + FP + FN), and mIoU is its mean over the classes (MPG Eq. 15-16).
        """
        has_truth = truth != NO_CLASS
        truth, predicted = truth[has_truth], predicted[has_truth]
        true_counts, predicted_counts, intersections = (
            np.bincount(class_ids, minlength=scheme.last_id + 1)
            for class_ids in (truth, predicted, truth[truth == predicted])
        )
        unions = true_counts + predicted_counts - intersections
        iou = {
            label_class.code: float(100 * intersections[label_class.id] / unions[label_class.id])
            for label_class in scheme
            if true_counts[label_class.id]
        }
        miou = float(np.mean(list(iou.values())))
        return cls(iou, miou, float(100 * intersections.sum() / len(truth)))

    def to_json(self) -> dict[str, Any]:
        """Return the form that `--json` prints."""
        return {"iou": self.iou, "miou": self.miou, "accuracy": self.accuracy}


@dataclass(frozen=True)
class FilterScore:
    """Holds the fraction of pseudo-labels that a filter keeps, and their accuracy, in percent."""

    retention: float  # of the points that have a true class, with the final model
    accuracy: float | None  # None if no point is kept


@dataclass(frozen=True)
class Evaluation(Score):
    """Holds the score on the clicked scans, with the settings and the learning curve."""

    effort: str
    strategy: str
    clicks: int  # including those on points without a true class
    curve: list[tuple[int, float]]  # the preview's mIoU against clicks
    filters: dict[str, FilterScore]  # "ppf" and "plf", if MPG ran
    test: Score | None  # on scans without clicks
    finished_scan_count: int = 0  # of the scans that were trained on in full, and not scored

    def to_json(self) -> dict[str, Any]:
        """Return the form that `--json` prints."""
        return super().to_json() | {
            "effort": self.effort,
            "strategy": self.strategy,
            "clicks": self.clicks,
            "finished_scans": self.finished_scan_count,
            "curve": self.curve,
            "filters": {
                name: {"retention": score.retention, "accuracy": score.accuracy}
                for name, score in self.filters.items()
            },
            "test": self.test.to_json() if self.test else None,
        }

    def plot(self, path: Path) -> None:
        """Plot mIoU against clicks to `path`, whose suffix selects the image format."""
        from matplotlib.figure import Figure  # slow to load

        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(*zip(*self.curve), "o-", color="#0072B2", label="preview")
        if self.effort != "preview":
            axes.plot(self.clicks, self.miou, "*", color="#D55E00", ms=14, label=self.effort)
        if self.test is not None:
            axes.plot(self.clicks, self.test.miou, "s", color="#009E73", label="scans not clicked")
        axes.set(xlabel=f"Clicks ({self.strategy})", ylabel="mIoU (%)", xlim=0, ylim=(0, 100))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
        with write_atomically(Path(path)) as temporary_path:
            figure.savefig(temporary_path)
