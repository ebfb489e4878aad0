"""Measure the mIoU as each component of `standard` is added, with 0.1% uniform clicks.

    python benchmarks/ablation.py [ROW...] [--seeds 0] [--log FILE]

Every row trains the small network, for at most as many steps as `standard` does.
"""

from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

from accuracy import evaluate_dataset, parse_arguments, run_sweep

from mpg.method import recipes
from mpg.method.recipes import STANDARD, Recipe
from mpg.sparse import select_engine
from mpg.workflows.train import network

PAPER_WEIGHTS = recipes.create_paper_recipe(voxel_count=1, labelled_fraction=0.001).weights
HALF_LENGTH = replace(STANDARD, steps=(300, 300))
CPCM = replace(
    HALF_LENGTH,
    inputs="colour",
    weights=replace(PAPER_WEIGHTS, contrastive=0, ppf=0),
    steps=HALF_LENGTH.steps[:1],
    class_balance=0,
    masked_view_interval=1,
    network_weight=1,
    use_refinement=False,
)
MPG = replace(CPCM, weights=PAPER_WEIGHTS, steps=HALF_LENGTH.steps)
SEEDED = replace(HALF_LENGTH, network_weight=1, use_refinement=False)
SHORT = STANDARD.with_total_steps(300)  # for CW-BASS v2's parts, which replace the entropy test
ROWS: dict[str, Recipe] = {
    "cpcm": CPCM,
    "+contrastive": replace(CPCM, weights=replace(PAPER_WEIGHTS, ppf=0)),
    "+ppf": replace(CPCM, weights=PAPER_WEIGHTS),
    "+stage-2": MPG,
    "+features": replace(MPG, inputs="features"),
    "+seeds": SEEDED,
    "+fusion": replace(HALF_LENGTH, use_refinement=False),
    "+refinement": HALF_LENGTH,
    "no-network": replace(STANDARD, steps=(1,), network_weight=0),
    "network-bf16": replace(SEEDED, steps=(300,)),
    "network-fp32": replace(SEEDED, steps=(300,)),
    "short": SHORT,
    "short-strict": replace(SHORT, selection="strict"),
    "short-dynamic": replace(SHORT, selection="dynamic"),
    "short-floor": replace(SHORT, selection="floor"),
    "short-floor+weighted": replace(SHORT, selection="floor", confidence_power=1),
    "short-floor+weighted+boundary": replace(
        SHORT, selection="floor", confidence_power=1, boundary=0.5
    ),
}


def score_row(row: str, dataset: str, seed: int) -> dict[str, Any]:
    """Return the scores of the recipe `ROWS[row]` on `dataset`."""
    select_row_engine = partial(select_engine, precision="fp32" if row.endswith("fp32") else "auto")
    with (
        patch.object(recipes, "STANDARD", ROWS[row]),
        patch.object(network, "select_engine", select_row_engine),
    ):
        return evaluate_dataset(dataset, "0.1%", seed, "standard")


if __name__ == "__main__":
    arguments = parse_arguments(ROWS, __doc__)
    runs = [
        ((row, dataset, "0.1%", seed), partial(score_row, row, dataset, seed))
        for row in arguments.rows
        for seed in arguments.seeds
        for dataset in arguments.sets
    ]
    run_sweep(runs, arguments.log)
