"""Measure mIoU per click budget on the real scans in the directory that MPG_TEST_DATA names.

    python benchmarks/accuracy.py [ROW...] [--seeds 0 1 2] [--log FILE]

Each dataset is clicked at 0.01% and 0.1% of its points. With --log, runs that the
file already contains are not repeated, so a sweep can be interrupted, or shared among processes.
"""

import argparse
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from mpg.workflows.evaluate import evaluate
from mpg.workflows.requests import TrainingOptions

DATASETS = ("facades", "rooms", "streets", "aerial")
CLICK_BUDGETS = ("0.01%", "0.1%")
ROWS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "preview-even": (CLICK_BUDGETS, {"effort": "preview"}),
    "preview-suggested": (("0.02%", "0.1%"), {"effort": "preview", "strategy": "suggested"}),
    "preview-corrective": (("0.02%", "0.1%"), {"effort": "preview", "strategy": "corrective"}),
    "preview-wrong": (("0.1%",), {"effort": "preview", "wrong": 0.05}),
    "standard-even": (CLICK_BUDGETS, {"effort": "standard"}),
    "standard-suggested": (("0.1%",), {"effort": "standard", "strategy": "suggested"}),
    "standard-wrong": (("0.1%",), {"effort": "standard", "wrong": 0.05}),
}
RunKey = tuple[str, str, str, int]  # row, dataset, clicks, seed


def list_scans(dataset: str) -> list[Path]:
    """Return the sorted LAZ files of the subdirectory `dataset` of MPG_TEST_DATA."""
    return sorted(Path(os.environ["MPG_TEST_DATA"], dataset).glob("*.laz"))


def evaluate_dataset(
    dataset: str, clicks: str, seed: int, effort: Any, **settings: Any
) -> dict[str, Any]:
    """Evaluate `dataset` with the budget `clicks`; return the JSON result and its duration."""
    options, start_time = TrainingOptions(effort=effort, seed=seed), time.perf_counter()
    result = evaluate(list_scans(dataset), clicks, options=options, **settings)
    return result.to_json() | {"seconds": time.perf_counter() - start_time}


def run_sweep(
    runs: Iterable[tuple[RunKey, Callable[[], dict[str, Any]]]], log_path: Path | None
) -> None:
    """Execute the `runs` that `log_path` lacks, and print each row's mean mIoU over seeds."""
    miou_table: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for key, run in runs:
        lines = log_path.read_text().splitlines() if log_path and log_path.exists() else []
        logged_runs = map(json.loads, lines)
        result = next((logged for logged in logged_runs if tuple(logged["key"]) == key), None)
        if result is None:
            result = {"key": key} | run()
            if log_path:
                with log_path.open("a") as file:
                    file.write(json.dumps(result) + "\n")
        row, dataset, clicks, _ = key
        miou_table[row][f"{dataset} {clicks}"].append(result["miou"])
        if result["test"]:
            miou_table[f"{row}, unseen scans"][f"{dataset} {clicks}"].append(result["test"]["miou"])
    for row, tasks in miou_table.items():
        means = {task: mean(scores) for task, scores in tasks.items()}
        cells = ", ".join(f"{task} {miou:.1f}" for task, miou in means.items())
        print(f"{row}: {mean(means.values()):.1f} ({cells})", flush=True)


def parse_arguments(rows: Iterable[str], description: str | None) -> argparse.Namespace:
    """Parse the table rows, datasets, seeds and log file that a benchmark is to use."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("rows", nargs="*", default=list(rows), help=", ".join(rows))
    parser.add_argument("--sets", nargs="+", default=DATASETS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--log", type=Path)
    return parser.parse_args()


def main() -> None:
    """Evaluate each selected row on each dataset, click budget and seed."""
    arguments = parse_arguments(ROWS, __doc__)
    runs = []
    for row in arguments.rows:
        budgets, settings = ROWS[row]
        for seed in arguments.seeds:
            for dataset in arguments.sets:
                test_scans = list_scans(f"{dataset}-unseen") if row.endswith("even") else []
                for clicks in budgets:
                    run = partial(
                        evaluate_dataset, dataset, clicks, seed, test=test_scans, **settings
                    )
                    runs.append(((row, dataset, clicks, seed), run))
    run_sweep(runs, arguments.log)


if __name__ == "__main__":
    main()
