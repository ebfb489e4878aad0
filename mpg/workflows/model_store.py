"""Model directories: the model card, the preview classifier's examples and the network file."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from mpg.atomic import replace_atomically
from mpg.errors import LabelError, TrainingError
from mpg.geometry.building import FEATURES_VERSION
from mpg.imaging.feature_store import IMAGE_FEATURES_VERSION
from mpg.method.blend import Blend, HoldoutScore
from mpg.project import Project, Scheme, is_project
from mpg.workflows.requests import Effort
from mpg.workflows.settings import CARD_FILE_NAME, NETWORK_FILE_NAME, find_last_model

FORMAT_VERSION = 1
MODEL_DIRECTORY_NAME = "model"  # inside an output directory of `segment`
EXAMPLES_FILE_NAME = "preview.safetensors"
_SUPPORTED_VERSIONS = (FORMAT_VERSION, FEATURES_VERSION)
_CORRUPTION_ERRORS = (
    *(OSError, SafetensorError, LabelError),
    *(AttributeError, LookupError, TypeError, ValueError),
)


class TrainingScan(NamedTuple):
    """The scale of a scan that a model has examples from, in metres."""

    spacing: float
    height: float
    voxel_size: float


@dataclass(frozen=True, eq=False)
class ModelCard:
    """A model's classes, its training settings and the preview classifier's N examples."""

    scheme: Scheme
    class_ids: list[int]  # of the model's K outputs, in order
    voxel_size: float  # metres
    effort: Effort
    seed: int
    features: np.ndarray  # (N, F) int16: the features of the labelled patches
    classes: np.ndarray  # (N,) indices into `class_ids`
    is_click: np.ndarray  # (N,) bool
    feature_sample: np.ndarray  # (M, F) int16: patches sampled uniformly from the scans
    scans: tuple[TrainingScan, ...] = ()  # optional in the file
    has_image_features: bool = False  # as the last columns of `features` and `feature_sample`
    label_trust: float = 0.0  # from 0 to 1; see `mpg.method.label_trust`
    blend: Blend | None = None  # None without a network, and in the models of release 0.1.0
    holdout_score: HoldoutScore | None = None  # None if no label was held out
    is_painted: np.ndarray | None = None  # (N,) bool; optional in the file
    # The (scan id, point index) of each example that the network or an ancestor was trained on.
    learned_points: frozenset[tuple[int, int]] = frozenset()

    def save(self, directory: Path) -> None:
        """Write the card's JSON file and examples file into `directory`, which is created."""
        metadata = {
            "format": FORMAT_VERSION,
            "features_version": FEATURES_VERSION,
            "image_features_version": IMAGE_FEATURES_VERSION if self.has_image_features else None,
            "scheme": self.scheme.to_json(),
            "class_ids": self.class_ids,
            "voxel_size": self.voxel_size,
            "effort": self.effort,
            "seed": self.seed,
            "label_trust": self.label_trust,
            "blend": self.blend and self.blend.to_json(),
            "holdout_score": self.holdout_score and self.holdout_score.to_json(),
            "scans": [
                {"spacing": scan.spacing, "height": scan.height, "voxel_size": scan.voxel_size}
                for scan in self.scans
            ],
        }
        arrays = {
            "features": self.features,
            "classes": self.classes,
            "is_click": self.is_click,
            "census": self.feature_sample,
        }
        if self.is_painted is not None:
            arrays["is_painted"] = self.is_painted
        if self.learned_points:
            arrays["learned_points"] = np.array(sorted(self.learned_points), np.int64)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / CARD_FILE_NAME).write_text(json.dumps(metadata, indent=1))
        contiguous_arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        save_file(contiguous_arrays, directory / EXAMPLES_FILE_NAME)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the card in `directory`.

        Raises `TrainingError` if it is missing, damaged or of an unsupported version.
        """
        if not (directory / CARD_FILE_NAME).is_file():
            raise TrainingError(
                f"{directory} is not a model: it contains no {CARD_FILE_NAME}. Specify a result "
                "folder, or a project that has been trained."
            )
        try:
            metadata = json.loads((directory / CARD_FILE_NAME).read_bytes())
            versions = (metadata["format"], metadata["features_version"])
            if versions != _SUPPORTED_VERSIONS:
                raise TrainingError(
                    f"{directory} is from another version of MPG Annotator: its format and feature "
                    f"versions are {versions}, not {_SUPPORTED_VERSIONS}. Use the version that "
                    "wrote it."
                )
            image_version = metadata.get("image_features_version")
            if image_version not in (None, IMAGE_FEATURES_VERSION):
                raise TrainingError(
                    f"{directory} has image features of version {image_version}, not "
                    f"{IMAGE_FEATURES_VERSION}. Use the version of MPG Annotator that wrote it."
                )
            arrays = load_file(directory / EXAMPLES_FILE_NAME)
            card = cls(
                learned_points=frozenset(
                    map(tuple, np.reshape(arrays.get("learned_points", []), (-1, 2)).tolist())
                ),
                scheme=Scheme.from_json(metadata["scheme"]),
                class_ids=metadata["class_ids"],
                voxel_size=metadata["voxel_size"],
                effort=metadata["effort"],
                seed=metadata["seed"],
                features=arrays["features"],
                classes=arrays["classes"],
                is_click=arrays["is_click"],
                is_painted=arrays.get("is_painted"),
                feature_sample=arrays["census"],
                has_image_features=image_version is not None,
                label_trust=metadata.get("label_trust", 0.0),
                blend=Blend.from_json(blend) if (blend := metadata.get("blend")) else None,
                holdout_score=load_holdout_score(directory),
                scans=tuple(
                    TrainingScan(scan["spacing"], scan["height"], scan["voxel_size"])
                    for scan in metadata.get("scans", ())
                ),
            )
            card._validate_arrays()
        except _CORRUPTION_ERRORS as error:
            raise TrainingError(f"The model in {directory} is damaged. Copy it again.") from error
        return card

    def _validate_arrays(self) -> None:
        """Raise `ValueError` unless the shapes, dtypes, class indices and lengths are consistent.

        Model files are untrusted input, and compiled code does not check array bounds.
        """
        has_valid_shapes = (
            self.features.shape == (len(self.classes), self.feature_sample.shape[1])
            and self.is_click.shape == self.classes.shape
            and (self.is_painted is None or self.is_painted.shape == self.classes.shape)
        )
        has_valid_dtypes = self.features.dtype == self.feature_sample.dtype == np.int16
        has_valid_classes = set(self.classes.tolist()) == set(range(len(self.class_ids)))
        lengths = (self.voxel_size, *(length for scan in self.scans for length in scan))
        has_valid_lengths = all(0 < length < np.inf for length in lengths)
        if not (has_valid_shapes and has_valid_dtypes and has_valid_classes and has_valid_lengths):
            raise ValueError("the model card has inconsistent shapes, dtypes, classes or lengths")
        if not 0 <= self.label_trust <= 1:
            raise ValueError(f"label_trust must be from 0 to 1; got {self.label_trust}")


def load_holdout_score(directory: Path) -> HoldoutScore | None:
    """Return the score in the card in `directory`, or None if it is absent or unreadable."""
    with suppress(*_CORRUPTION_ERRORS):
        metadata = json.loads((directory / CARD_FILE_NAME).read_bytes())
        return HoldoutScore.from_json(metadata["holdout_score"])
    return None


def resolve_model_directory(path: Path) -> Path:
    """Return the model directory for `path`: a project, a result directory or a model directory.

    Raises `TrainingError` for a project that has no model.
    """
    if not is_project(path):
        nested_directory = path / MODEL_DIRECTORY_NAME
        return nested_directory if (nested_directory / CARD_FILE_NAME).is_file() else path
    with Project(path, read_only=True) as project:
        if (model_directory := find_last_model(project)) is None:
            raise TrainingError(f"{path.name} has no model yet. Open it and train first.")
        return model_directory


def get_next_run_directory(runs_directory: Path) -> Path:
    """Return the path for a new run, named with the six-digit number after the highest in use."""
    run_numbers = (int(directory.name) for directory in runs_directory.glob("[0-9]" * 6))
    return runs_directory / f"{max(run_numbers, default=0) + 1:06}"


def save_run(
    run_directory: Path, card: ModelCard, write_network: Callable[[Path], object] | None = None
) -> None:
    """Create `run_directory` atomically, with `card` and optionally a network.

    `write_network` is called with the path at which it must create the network file.
    """
    with replace_atomically(run_directory) as temporary_directory:
        card.save(temporary_directory)
        if write_network is not None:
            write_network(temporary_directory / NETWORK_FILE_NAME)
