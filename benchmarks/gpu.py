"""Test, time and score training on a GPU, with the scans in MPG_TEST_DATA/facades-colour.

    python benchmarks/gpu.py [PART...] [--steps N]

Without arguments, every part runs, each in a process of its own.
`tests` runs the tests that use a GPU. `steps` times a step of each effort. `network` times
Res16UNet34C, also on spconv-triton if that is installed. `standard`, `thorough` and `paper` each
train on 0.1% of the points and score the result.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from accuracy import list_scans
from engine import CLASS_COUNT, create_batch, read_voxels

from mpg.method.batches import TrainingBlock
from mpg.method.events import TrainingStarted, TrainingStep
from mpg.method.gpu_batches import fit_batch_to_device
from mpg.method.recipes import Recipe, select_recipe
from mpg.method.training import Trainer
from mpg.method.unet import RES16UNET34C, UNet
from mpg.progress import Event
from mpg.sparse import Engine, Grid, select_engine
from mpg.workflows.evaluate import evaluate
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.train import network

DATASET, CLICKS = "facades-colour", "0.1%"
EFFORTS = ("standard", "thorough", "paper")
GPU_TESTS = ("sparse/test_convolution.py", "sparse/test_gpu.py", "method/test_gpu_training.py")
TIMED_REPORTS = 5


def run_tests() -> None:
    """Run the tests that use a GPU if there is one. Raises `CalledProcessError` if any fails."""
    paths = [Path(__file__).parents[1] / "tests" / name for name in GPU_TESTS]
    options = ["-q", "--tb=short", "--numprocesses=auto", "--maxprocesses=6", "-k", "not numba"]
    subprocess.run([sys.executable, "-m", "pytest", *options, *paths], check=True)


def collect_training_blocks() -> list[TrainingBlock]:
    """Return the blocks that `standard` trains on, by interrupting an evaluation."""
    with patch.object(network, "Trainer", side_effect=InterruptedError) as trainer_type:
        with suppress(InterruptedError):
            evaluate(list_scans(DATASET), CLICKS)
        return trainer_type.call_args.args[0]


def measure_steps(blocks: list[TrainingBlock], recipe: Recipe, engine: Engine) -> str:
    """Return the duration, throughput and GPU utilisation of whole steps of stage 2."""
    class_ids = list(range(blocks[0].seeds.shape[1]))
    trainer = Trainer(blocks, class_ids, replace(recipe, steps=(1, 10**6)), engine)
    block_sizes = [len(block.inputs) for block in blocks]
    batch = fit_batch_to_device(recipe, trainer.model.student, engine, sum(block_sizes))
    steps = (report.step for report in trainer if report.stage == 2)
    first_step, start_time = list(islice(steps, 3))[-1], time.perf_counter()
    last_step = list(islice(steps, TIMED_REPORTS))[-1]
    seconds = (time.perf_counter() - start_time) / (last_step - first_step)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step_count = next(steps) - last_step
    busy_seconds = measure_busy_seconds(profiler) / step_count
    crop_size = min(batch.voxels_per_crop, max(block_sizes))
    return (
        f"{batch.crop_count} crops of {crop_size:,} voxels, {1000 * seconds:.1f} ms a step, "
        f"{batch.crop_count * crop_size / seconds:,.0f} voxels a second, "
        f"GPU busy {busy_seconds / seconds:.0%}, "
        f"peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB"
    )


def measure_busy_seconds(profiler: torch.profiler.profile) -> float:
    """Return the time during which at least one kernel or copy was running, on any stream."""
    events = (event for event in profiler.events() if event.device_type.name == "CUDA")
    busy_microseconds = last_end = 0.0
    for start, end in sorted((event.time_range.start, event.time_range.end) for event in events):
        busy_microseconds += max(0, end - max(start, last_end))
        last_end = max(last_end, end)
    return busy_microseconds / 1e6


def time_steps() -> None:
    """Print the step timings of each effort."""
    blocks, engine = collect_training_blocks(), select_engine(device="cuda")
    for effort in EFFORTS:
        torch.cuda.reset_peak_memory_stats()
        recipe = select_recipe(effort, voxel_count=1, labelled_fraction=0.001)
        print(f"{effort} on {engine.description}: {measure_steps(blocks, recipe, engine)}")


def time_network() -> None:
    """Print the median time of Res16UNet34C's maps, forward and backward pass on whole scans."""
    coordinates = torch.from_numpy(create_batch(*map(read_voxels, list_scans(DATASET)))).cuda()
    unet, inputs = UNet(RES16UNET34C, 3, CLASS_COUNT).cuda(), torch.rand(len(coordinates), 3).cuda()
    grids: dict[str, Callable[[torch.Tensor], Grid]] = {"ours": select_engine("triton").grid}
    parameters = torch.nn.ModuleList([unet])
    if find_spec("spconv_triton"):
        from spconv_unet import SpconvGrid, create_spconv_modules

        modules = create_spconv_modules(unet)
        parameters.extend(modules.values())
        grids["spconv-triton"] = partial(SpconvGrid, modules=modules)
    for name, create_grid in grids.items():
        durations = []
        for _ in range(15):
            parameters.zero_grad()
            start_time = time.perf_counter()
            unet(inputs, create_grid(coordinates))[0].square().mean().backward()
            torch.cuda.synchronize()
            durations.append(time.perf_counter() - start_time)
        print(f"Res16UNet34C on {len(inputs):,} voxels, {name}: {1000 * median(durations):.1f} ms")


def score_training(effort: Any, steps: int | None) -> None:
    """Print the mIoU of a whole training with `effort`, and the time from its start to its end."""
    times: list[float] = []

    def record_time(event: Event) -> None:
        """Record when training starts, and when each of its steps is reported."""
        if isinstance(event, TrainingStarted | TrainingStep):
            times.append(time.perf_counter())

    options, start_time = TrainingOptions(effort, device="cuda", steps=steps), time.perf_counter()
    result = evaluate(list_scans(DATASET), CLICKS, options=options, listener=record_time)
    print(
        f"{effort}: {result.miou:.1f} mIoU (preview {result.curve[-1][1]:.1f}), "
        f"{times[-1] - times[0]:.0f} s of training, {time.perf_counter() - start_time:.0f} s in all"
    )


def main() -> None:
    """Run one part in this process, or several in a process each."""
    parts = {"tests": run_tests, "steps": time_steps, "network": time_network}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*parts, *EFFORTS])
    parser.add_argument("--steps", type=int, help="shortens the scored trainings")
    arguments = parser.parse_args()
    parts |= {effort: partial(score_training, effort, arguments.steps) for effort in EFFORTS}
    if unknown_parts := set(arguments.parts) - set(parts):
        parser.error(f"PART must be one of {', '.join(parts)}; got {', '.join(unknown_parts)}.")
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. Run mpg doctor for the reason.")
    if "MPG_TEST_DATA" not in os.environ or not list_scans(DATASET):
        sys.exit(f"Set MPG_TEST_DATA to a directory with labelled LAZ scans in {DATASET}/.")
    if len(arguments.parts) == 1:
        parts[arguments.parts[0]]()
    else:
        options = [f"--steps={arguments.steps}"] if arguments.steps else []
        commands = ([sys.executable, __file__, part, *options] for part in arguments.parts)
        exit_codes = list(map(subprocess.call, commands))
        sys.exit(any(exit_codes))


if __name__ == "__main__":
    main()
