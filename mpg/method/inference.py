"""Inference on a whole block, averaged over several augmented views."""

from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch

from mpg.errors import is_gpu_memory_error
from mpg.method.block_inputs import BlockInputs
from mpg.method.inputs import encode_inputs
from mpg.method.model import Model
from mpg.method.network_pass import NetworkPass
from mpg.method.plf import TeacherPrediction, compare_views
from mpg.method.ppf import PseudoLabels, compute_prototype_pseudo_labels
from mpg.method.views import create_rotated_view
from mpg.sparse import Engine, select_engine


@dataclass(frozen=True, eq=False)
class InferenceResult:
    """A model's outputs for V voxels of a block."""

    probabilities: torch.Tensor  # (V, K): the student's, averaged over the views
    features: torch.Tensor  # (V, C): the student's before its head, in the first view
    ppf: PseudoLabels
    plf: TeacherPrediction  # the teacher's; in stage 1, which has no teacher, the student's


def run_inference(
    model: Model, block: BlockInputs, voxel_indices: np.ndarray, engine: Engine, view_count: int
) -> InferenceResult:
    """Run `model` on `view_count` (at least 2) views of `block`, for the voxels `voxel_indices`.

    The views are the same in every call. Unlike a crop, a block cannot be made smaller, so if GPU
    memory runs out, inference is repeated on the CPU.
    """
    try:
        return _run_on_device(model, block, voxel_indices, engine, view_count)
    except RuntimeError as error:
        if not is_gpu_memory_error(error):
            raise
    # Outside the `except` clause, the traceback no longer keeps the GPU tensors alive.
    cpu_engine = select_engine(device="cpu")
    cpu_model = deepcopy(model).to(cpu_engine.device)
    return _run_on_device(cpu_model, block, voxel_indices, cpu_engine, view_count)


@torch.no_grad()
def _run_on_device(
    model: Model, block: BlockInputs, voxel_indices: np.ndarray, engine: Engine, view_count: int
) -> InferenceResult:
    """Do the work of `run_inference` on the engine's device, with no fallback."""
    device, rng = engine.device, np.random.default_rng(0)
    all_voxels = torch.arange(len(block), device=device)
    inputs = encode_inputs(model.encoding, [block], device).select_voxels(all_voxels)
    positions = torch.tensor(block.positions[None], dtype=torch.float32).to(device)
    voxels = torch.tensor(voxel_indices).to(device)
    student, teacher = model.student.eval(), model.teacher
    probability_sum = torch.zeros(len(voxel_indices), len(model.class_ids), device=device)
    teacher_probabilities = []
    for view_index in range(view_count):
        view_pass = NetworkPass([create_rotated_view(positions, inputs, rng)], voxels, engine)
        (output,) = view_pass.run_network(student)
        probability_sum += output.scores.exp()
        if view_index == 0:
            features = output.select_features()
        if view_index < 2:
            (output,) = view_pass.run_network(teacher) if teacher else (output,)
            teacher_probabilities.append(output.scores.exp())
        del view_pass, output  # before the next view is allocated, to lower the peak memory
    ppf = compute_prototype_pseudo_labels(features, student.bank.prototypes, threshold=0)
    plf = compare_views(*teacher_probabilities)
    return InferenceResult(probability_sum / view_count, features, ppf, plf)
