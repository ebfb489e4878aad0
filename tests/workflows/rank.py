"""Runs `mpg` as one of two ranks, with injected faults. test_ranks.py starts this script.

On success, it writes the rank's model and step log to the current directory.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch

from mpg.method import training
from mpg.workflows.train import holdout, network
from mpg_annotator.cli import run_command_line

RANK, FATAL_STEP = int(os.environ["RANK"]), int(sys.argv[1])
compute_gradients, evaluate_gate = training.Trainer._compute_gradients, holdout.evaluate_gate
trainers, step_log = [], []


def compute_gradients_with_faults(trainer, sampler):
    """Log each step. Rank 1 runs out of memory in its second call, and exits at `FATAL_STEP`."""
    trainers.append(trainer)
    if RANK == 1 and len(trainers) == 2:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    if RANK == 1 and trainer.step == FATAL_STEP:
        os._exit(9)
    metrics = compute_gradients(trainer, sampler)
    local_gradient = trainer.model.student.network.head.bias.grad.tolist()
    batch_shape = sampler.recipe.crop_count, sampler.recipe.voxels_per_crop
    step_log.append([trainer.stage, trainer.step, *batch_shape, local_gradient])
    return metrics


training.Trainer._compute_gradients = compute_gradients_with_faults
training.REPORT_SECONDS = (1000, 0)[RANK]  # the ranks never agree on when a report is due
network.CHECKPOINT_INTERVAL, network.MAX_OVERHEAD_FRACTION = 0, 1000
holdout.evaluate_gate = lambda *arguments: replace(evaluate_gate(*arguments), verdict="strict")
exit_status = run_command_line(sys.argv[2:])
if exit_status == 0:
    trainers[-1].model.save(Path(f"{RANK}.safetensors"))
    Path(f"{RANK}.json").write_text(json.dumps({"steps": step_log, "rule": trainers[-1].selection}))
sys.exit(exit_status)
