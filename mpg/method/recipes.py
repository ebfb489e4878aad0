"""The hyperparameters of each effort. docs/method.md gives the reasons and the measurements."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from mpg.method.thresholds import PLF_ENTROPY_LIMIT, PPF_THRESHOLD
from mpg.method.unet import RES16UNET34C, SMALL, Architecture

# Stage 2's filter for the teacher's labels: MPG's entropy test, or one of CW-BASS v2's thresholds.
Selection = Literal["entropy", "strict", "dynamic", "floor"]


@dataclass(frozen=True)
class LossWeights:
    """The weight of each loss term. Zero disables the term."""

    clicks: float
    consistency: float  # CPCM's λc
    masked: float  # CPCM's λm
    contrastive: float  # MPG's α
    ppf: float
    plf: float
    seeds: float  # cross-entropy against the preview's confident predictions

    def to_json(self) -> dict[str, float]:
        """Return the weights under their stored names."""
        return {
            "clicks": self.clicks,
            "consistency": self.consistency,
            "masked": self.masked,
            "contrastive": self.contrastive,
            "ppf": self.ppf,
            "plf": self.plf,
            "seeds": self.seeds,
        }


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of training and inference."""

    architecture: Architecture
    inputs: Literal["colour", "features"]
    optimiser: Literal["sgd", "adamw"]
    learning_rate: float
    weight_decay: float
    weights: LossWeights
    steps: tuple[int, ...]  # the step count of each stage
    epochs: int  # per stage; CPCM ramps its loss weights up over the first five
    max_voxel_count: int  # of the training data, so that memory is independent of project size
    crop_count: int  # per batch
    voxels_per_crop: int
    mask_divisions: int  # CPCM's G: the number of mask regions along each axis
    max_tilt: float  # of a view about x and y, in radians
    dropout_probability: float  # that a view loses a fifth of its cells
    class_balance: float = 0.0  # in the pseudo-label losses: 1 weights all classes equally
    masked_view_interval: int = 1  # steps
    view_count: int = 2  # that inference averages
    network_weight: float = 1.0  # its default blend weight against the preview; 1 is never fitted
    use_refinement: bool = False  # whether to blend in a random forest on single voxels too
    ppf_threshold: float = PPF_THRESHOLD
    plf_entropy_limit: float = PLF_ENTROPY_LIMIT
    selection: Selection = "entropy"
    gated: bool = False  # whether the gate may override `selection`, using held-out labels
    confidence_power: float = 0.0  # CW-BASS's γ: each teacher label is weighted by confidence^γ
    boundary: float = 0.0  # the weight of CW-BASS's boundary loss, relative to the PLF loss
    # Whether both views share a pass, the teacher's labels are cached, and batches grow on a GPU.
    allows_shortcuts: bool = False

    def format_identity(self) -> str:
        """Return the text by which a stored checkpoint is matched to its recipe."""
        fields = {
            "architecture": _format_call("Architecture", self.architecture.to_json()),
            "inputs": f"'{self.inputs}'",
            "optimiser": f"'{self.optimiser}'",
            "learning_rate": self.learning_rate,
            "weight_decay": self.weight_decay,
            "weights": _format_call("Weights", self.weights.to_json()),
            "steps": self.steps,
            "epochs": self.epochs,
            "voxels": self.max_voxel_count,
            "crops": self.crop_count,
            "crop_voxels": self.voxels_per_crop,
            "mask_cells": self.mask_divisions,
            "tilt": self.max_tilt,
            "thinning": self.dropout_probability,
            "balance": self.class_balance,
            "masked_every": self.masked_view_interval,
            "views": self.view_count,
            "network_share": self.network_weight,
            "refined": self.use_refinement,
            "ppf_threshold": self.ppf_threshold,
            "plf_entropy_limit": self.plf_entropy_limit,
            "selection": f"'{self.selection}'",
            "gated": self.gated,
            "confidence_power": self.confidence_power,
            "boundary": self.boundary,
        }
        return _format_call("Recipe", fields)

    def with_total_steps(self, total_steps: int) -> "Recipe":
        """Return a copy with about `total_steps` steps, in the same ratio between the stages."""
        steps = (max(1, round(total_steps * count / sum(self.steps))) for count in self.steps)
        return replace(self, steps=tuple(steps))

    def split_across_ranks(self, rank_count: int) -> "Recipe":
        """Return the recipe of one rank's part of each batch, for `rank_count` ranks.

        Each rank keeps at least two crops: one at a label, and one at a random position.
        """
        crops_per_rank = math.ceil(self.crop_count / rank_count)
        return replace(self, crop_count=max(crops_per_rank, min(self.crop_count, 2)))


def _format_call(name: str, fields: Mapping[str, object]) -> str:
    """Return the text `name(key=value, ...)`."""
    return f"{name}({', '.join(f'{key}={value}' for key, value in fields.items())})"


STANDARD = Recipe(
    architecture=SMALL,
    inputs="features",
    optimiser="adamw",
    learning_rate=0.01,
    weight_decay=0.02,
    weights=LossWeights(
        clicks=0.05, consistency=1, masked=0.2, contrastive=0.05, ppf=0.05, plf=0.25, seeds=2
    ),
    steps=(200, 400),
    epochs=20,
    max_voxel_count=1_200_000,
    crop_count=4,
    voxels_per_crop=3000,
    mask_divisions=4,
    max_tilt=0.0,
    dropout_probability=0.0,
    class_balance=0.5,
    masked_view_interval=4,
    view_count=4,
    network_weight=0.5,
    use_refinement=True,
    gated=True,
    allows_shortcuts=True,
)

THOROUGH = replace(
    STANDARD,
    architecture=Architecture(48, 1, (48, 64, 128, 192, 128, 96, 64, 48), (2,) * 8),
    learning_rate=0.004,
    steps=(3000, 3000),
    max_voxel_count=8_000_000,
    crop_count=8,
    voxels_per_crop=12_000,
    masked_view_interval=1,
    view_count=8,
)


def select_recipe(effort: str, voxel_count: int, labelled_fraction: float) -> Recipe:
    """Return the recipe of `effort`. Only the paper's depends on the other two arguments."""
    fixed_recipes = {"standard": STANDARD, "thorough": THOROUGH}
    return fixed_recipes.get(effort) or create_paper_recipe(voxel_count, labelled_fraction)


def create_paper_recipe(voxel_count: int, labelled_fraction: float) -> Recipe:
    """Return MPG's published recipe, with 300 epochs over `voxel_count` voxels in each stage.

    CPCM's settings are those of the S3DIS label budget (0.1% or 0.01%) nearer `labelled_fraction`.
    """
    masked_weight, mask_divisions = (5, 4) if labelled_fraction > 0.001 / 10**0.5 else (10, 8)
    crop_count, voxels_per_crop, epochs = 4, 80_000, 300  # two GPUs, with two 8 m crops each
    steps = epochs * math.ceil(voxel_count / (crop_count * voxels_per_crop))
    return Recipe(
        architecture=RES16UNET34C,
        inputs="colour",
        optimiser="sgd",
        learning_rate=0.01,
        weight_decay=1e-3,
        weights=LossWeights(
            clicks=1, consistency=2, masked=masked_weight, contrastive=1, ppf=1, plf=1, seeds=0
        ),
        steps=(steps, steps),
        epochs=epochs,
        max_voxel_count=2 * voxel_count,  # all voxels, including the blocks' halos
        crop_count=crop_count,
        voxels_per_crop=voxels_per_crop,
        mask_divisions=mask_divisions,
        max_tilt=math.pi / 32,
        dropout_probability=0.2,
    )
