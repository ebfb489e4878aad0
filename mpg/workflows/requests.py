"""Options and requests for training and the preview. Importing this does not load torch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, cast, get_args

import numpy as np

from mpg.errors import TrainingError
from mpg.method.thresholds import PLF_ENTROPY_LIMIT, PPF_THRESHOLD
from mpg.project import Snapshot
from mpg.workflows.dense_labels import DenseLabels

Effort = Literal["preview", "standard", "thorough", "paper"]
ImageFeatures = Literal["auto", "on", "off"]
DEFAULT_MAX_AREA = 0.25  # square metres, of a part that is absorbed


def get_default_image_features() -> ImageFeatures:
    """Return the value of the MPG_IMAGE_FEATURES environment variable, or else "auto"."""
    return cast(ImageFeatures, os.environ.get("MPG_IMAGE_FEATURES") or "auto")


def check_choice(name: str, value: str, choices: object) -> None:
    """Raise `TrainingError` unless the parameter `name` has a `value` in the Literal `choices`."""
    if value not in get_args(choices):
        raise TrainingError(f"{name} must be one of {', '.join(get_args(choices))}; got {value!r}.")


@dataclass(frozen=True)
class TrainingOptions:
    """The parameters of a training run. Raises `TrainingError` for an invalid effort or steps."""

    effort: Effort = "standard"
    seed: int = 0
    device: str = "auto"
    engine: str = "auto"
    steps: int | None = None  # over both stages, or None for the effort's default
    ppf_threshold: float = PPF_THRESHOLD
    plf_entropy_limit: float = PLF_ENTROPY_LIMIT
    # "auto" uses them if the encoder's weights can be had, and "on" fails otherwise.
    image_features: ImageFeatures = field(default_factory=get_default_image_features)

    def __post_init__(self) -> None:
        check_choice("effort", self.effort, Effort)
        check_choice("image_features", self.image_features, ImageFeatures)
        if self.steps is not None and self.steps < 1:
            raise TrainingError(
                f"steps must be at least 1, or None for the default of effort={self.effort!r}; "
                f"got {self.steps}."
            )


DEFAULT_TRAINING_OPTIONS = TrainingOptions()


@dataclass(frozen=True, eq=False)
class VisiblePoints:
    """A sample of the points on screen, by scan id. The preview predicts their blocks first."""

    point_indices: Mapping[int, np.ndarray]
    priorities: Mapping[int, np.ndarray]  # one weight per point; higher is predicted sooner


@dataclass(frozen=True)
class PreviewRequest:
    """Asks a worker to prepare or predict the scans `scan_ids` of a snapshot."""

    snapshot: Snapshot
    scan_ids: tuple[int, ...]  # the most urgent first
    uses_images: bool = False
    image_revision: int | None = None  # changes when image features arrive or are switched


@dataclass(frozen=True)
class ImageRequest:
    """Asks for the missing image features of the prepared scans `scan_ids`."""

    snapshot: Snapshot
    scan_ids: tuple[int, ...]  # the most urgent first
    options: TrainingOptions


@dataclass(frozen=True)
class TrainingRequest:
    """Asks for a model trained on the labels of a snapshot."""

    snapshot: Snapshot
    options: TrainingOptions
    afresh: bool  # ignore the last model
    visible_scan_ids: tuple[int, ...]  # the scans whose overlays refresh during training
    dense_labels: DenseLabels = field(default_factory=dict)  # the snapshot has only examples
