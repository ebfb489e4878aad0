"""Trains, resumes and applies a model on a mock GPU. test_second_device.py starts this script.

The mock device computes on the CPU. Like a GPU, it rejects operands that are still on the CPU, and
has no `numpy()`. Like Apple's GPU, it has no float64. This is a script because torch cannot
unregister a device. It prints JSON with its number of launches, and the counts of a training step.
"""

import json
import sys
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace
from importlib.util import find_spec
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from mpg.method import recipes, training
from mpg.method.events import TrainingStep
from mpg.progress import ignore_event
from mpg.project import Project
from mpg.sparse import Engine, select_engine
from mpg.workflows.learning import ProjectPreview
from mpg.workflows.learning.preparation import prepare_scans
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.settings import find_last_model
from mpg.workflows.train import network, train_project
from mpg.workflows.train.callbacks import RunCallbacks

_setup_privateuseone_for_python_backend("mock")
torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor() would bypass `MockDeviceMode`
MOCK_DEVICE, aten = torch.device("mock", 0), torch.ops.aten
INDEXING_OPERATORS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
ALLOCATING_OPERATORS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
# The host must wait for a GPU to learn the value, or the shape, of these operators' results.
WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
counts = Counter()


class MockTensor(torch.Tensor):
    """A tensor on the mock device, which wraps a CPU tensor."""

    @staticmethod
    def __new__(cls, cpu_tensor):
        assert cpu_tensor.dtype != torch.float64
        layout = cpu_tensor.shape, cpu_tensor.stride(), cpu_tensor.storage_offset()
        tensor = cls._make_wrapper_subclass(
            cls, *layout, dtype=cpu_tensor.dtype, device=MOCK_DEVICE
        )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    def tolist(self):
        counts["synchronisations"] += 1
        return self.cpu_tensor.tolist()

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("Used outside `MockDeviceMode`.")


class MockDeviceMode(TorchDispatchMode):
    """Runs the mock device's operations on the CPU, counts them and rejects mixed devices."""

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        kwargs, packet = kwargs or {}, operator.overloadpacket
        tensors = list_tensors([*args, *kwargs.values()])
        is_on_device = any(isinstance(tensor, MockTensor) for tensor in tensors)
        if is_on_device and packet is not aten.copy_:
            operands = list_tensors(args[::2]) if packet in INDEXING_OPERATORS else tensors
            assert all(isinstance(t, MockTensor) or not t.dim() for t in operands), (
                f"{operator} mixes devices"
            )
        cpu_kwargs = {name: map_tensors(unwrap_tensor, value) for name, value in kwargs.items()}
        if device := kwargs.get("device"):
            is_on_device, cpu_kwargs["device"] = device.type == MOCK_DEVICE.type, "cpu"
        result = operator(*map_tensors(unwrap_tensor, args), **cpu_kwargs)
        count_operation(operator, tensors, is_on_device)
        if not is_on_device:
            return result
        if packet in ALLOCATING_OPERATORS:
            result.zero_()  # for the outputs of kernels that are only counted
        result = map_tensors(MockTensor, result)
        if operator.is_view or operator._schema.is_mutable:
            return return_and_correct_aliasing(operator, args, kwargs, result)
        return result


def list_tensors(arguments):
    """Return the tensors among an operator's `arguments`, including those in lists."""
    groups = (value if isinstance(value, list | tuple) else [value] for value in arguments)
    return [value for group in groups for value in group if isinstance(value, torch.Tensor)]


def map_tensors(function, value):
    """Apply `function` to the tensors in `value`. torch's pytree would take most of the time."""
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def unwrap_tensor(tensor):
    return tensor.cpu_tensor if isinstance(tensor, MockTensor) else tensor


def count_operation(operator, tensors, is_result_on_device):
    """Count what `operator` would cost on a GPU. An operator counts as one launch."""
    sides = {isinstance(tensor, MockTensor) for tensor in tensors if tensor.dim()}
    if not (is_result_on_device or True in sides):
        return
    if operator.overloadpacket in INDEXING_OPERATORS:
        is_waiting = tensors[1].dtype == torch.bool
    else:
        is_waiting = bool(WAITING_TAGS & set(operator.tags))
    if len(sides | {is_result_on_device}) == 2:
        counts.update(transfers=1, transferred_bytes=tensors[-1].nbytes)
    elif not (operator.is_view or operator.overloadpacket in ALLOCATING_OPERATORS):
        counts.update(launches=1, synchronisations=int(is_waiting))


def count_training_step(preview, recipe):
    """Return the mean counts of a step of stage 2 on the Triton engine, whose kernels do nothing.

    Each step is reported, which adds one synchronisation.
    """
    from triton.runtime import KernelInterface

    from mpg.sparse.gpu.grid import TritonGrid

    def count_launch(*arguments, **constants):
        counts["launches"] += 1

    engine = Engine("triton", MOCK_DEVICE, torch.bfloat16, TritonGrid)
    blocks = network.build_training_blocks(preview, recipe, ignore_event)
    step_count = recipe.masked_view_interval
    with (
        patch.object(KernelInterface, "__getitem__", lambda kernel, grid: count_launch),
        patch.object(training, "REPORT_SECONDS", 0),
    ):
        class_ids, recipe = preview.class_ids.tolist(), replace(recipe, steps=(1, 1000))
        trainer = training.Trainer(blocks, class_ids, recipe, engine)
        reports = (report for report in trainer if report.stage == 2)
        next(reports)
        counts.clear()
        for _ in range(step_count):
            next(reports)
    return {name: count / step_count for name, count in counts.items()}


def stop_in_stage_2(event):
    if isinstance(event, TrainingStep) and event.stage == 2:
        raise InterruptedError


def train_resume_and_apply(project):
    options = TrainingOptions()
    with suppress(InterruptedError):
        train_project(project, options, listener=stop_in_stage_2)
    train_project(project, options)  # from the checkpoint
    train_project(project, options)  # from the last model
    snapshot = project.snapshot(examples_only=True)
    preview = ProjectPreview(snapshot, prepare_scans(snapshot))
    callbacks = RunCallbacks(report_progress=ignore_event, commit_result=ignore_event)
    network.apply_network(find_last_model(project), preview, options, callbacks)
    return preview


if __name__ == "__main__":
    project_directory, device = sys.argv[1:]
    engine = replace(select_engine("torch", "cpu"), device=torch.device(device))
    network.select_engine = lambda *args, **kwargs: engine
    network.CHECKPOINT_INTERVAL = 0
    standard_recipe = recipes.STANDARD
    recipes.STANDARD = replace(
        recipes.STANDARD, steps=(1, 1), crop_count=2, view_count=2, selection="floor", boundary=0.5
    )
    with (
        Project(project_directory) as project,
        MockDeviceMode() if device == "mock" else nullcontext(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        preview = train_resume_and_apply(project)
        result = {"launches": counts["launches"]}
        if device == "mock" and find_spec("triton"):
            result["step"] = count_training_step(preview, standard_recipe)
    print(json.dumps(result))
