"""Collective operations between the processes (ranks) that `torchrun` starts for one training.

Every rank must make the same calls in the same order. Ranks synchronise over gloo, which fails
immediately when a process exits. nccl would block without an error, so it is used only for tensors,
after a gloo call has confirmed that every rank is ready.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mpg.errors import ClusterError, EngineError
from mpg.sparse.devices import select_device

# The other ranks wait in a broadcast while rank 0 prepares and labels all the scans.
BROADCAST_TIMEOUT = timedelta(days=7)

Value = TypeVar("Value")


@dataclass(frozen=True)
class RankGroup:
    """This process's membership of a group of ranks. By default it is the only one.

    Every rank must call each method. They raise `ClusterError` if another rank has exited.
    """

    rank: int = 0
    world_size: int = 1
    device: str = "cpu"
    _broadcast_group: Any = None
    _tensor_group: Any = None

    def broadcast_object(self, value: Value) -> Value:
        """Return rank 0's picklable `value` on every rank, waiting up to `BROADCAST_TIMEOUT`."""
        objects = [value]
        if self.world_size > 1:
            with _translate_distributed_errors():
                dist.broadcast_object_list(objects, 0, self._broadcast_group)
        return objects[0]

    def all_reduce_any(self, *flags: bool) -> list[bool]:
        """Return, for each of `flags`, whether it is true on any rank."""
        if self.world_size == 1:
            return list(flags)
        true_counts = torch.tensor(flags, dtype=torch.int32)
        with _translate_distributed_errors():
            dist.all_reduce(true_counts)
        return true_counts.bool().tolist()

    def all_reduce_mean(self, tensors: Sequence[Tensor]) -> None:
        """Average `tensors` over the ranks, in place. Boolean tensors get the logical OR."""
        self._run_collective(
            tensors, lambda flat, group: dist.all_reduce(flat.div_(self.world_size), group=group)
        )

    def broadcast_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite `tensors` on every rank with those of rank 0."""
        self.all_reduce_any(False)  # a barrier that fails if a rank has exited
        self._run_collective(tensors, lambda flat, group: dist.broadcast(flat, 0, group))

    @torch.no_grad()
    def _run_collective(
        self, tensors: Sequence[Tensor], collective: Callable[[Tensor, Any], object]
    ) -> None:
        """Apply `collective` to `tensors` in place, concatenated because a network has hundreds."""
        if self.world_size > 1:
            flat = torch.cat([tensor.float().flatten() for tensor in tensors])
            with _translate_distributed_errors():
                collective(flat, self._tensor_group)
            for tensor, values in zip(tensors, flat.split([tensor.numel() for tensor in tensors])):
                tensor.copy_(values.view_as(tensor))


SINGLE_PROCESS = RankGroup()


@contextmanager
def join_rank_group(device: str) -> Iterator[RankGroup]:
    """Connect to the other ranks for the duration of the context.

    `device` is auto, cpu or cuda; a GPU rank uses the GPU with the index `LOCAL_RANK`. Raises
    `EngineError` for another `device`, or if only some ranks have a GPU.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise EngineError(
            f"The device {device!r} is invalid under torchrun, where each rank has its own device. "
            "Choose auto, cpu or cuda."
        )
    uses_gpu = device == "cuda" or (device == "auto" and torch.cuda.is_available())
    device = str(select_device(f"cuda:{os.environ['LOCAL_RANK']}")) if uses_gpu else "cpu"
    if uses_gpu:
        torch.cuda.set_device(device)
    with _translate_distributed_errors():
        dist.init_process_group("gloo")
    try:
        rank, world_size = dist.get_rank(), dist.get_world_size()
        any_gpu, any_cpu = RankGroup(rank, world_size).all_reduce_any(uses_gpu, not uses_gpu)
        if any_gpu and any_cpu:
            raise EngineError("Only some of the ranks have a GPU. Use those, or the device cpu.")
        with _translate_distributed_errors():
            broadcast_group = dist.new_group(timeout=BROADCAST_TIMEOUT)
            uses_nccl = uses_gpu and dist.is_nccl_available()  # Windows builds have only gloo
            tensor_group = dist.new_group(backend="nccl") if uses_nccl else None
        yield RankGroup(rank, world_size, device, broadcast_group, tensor_group)
    finally:
        dist.destroy_process_group()


@contextmanager
def _translate_distributed_errors() -> Iterator[None]:
    """Convert the `RuntimeError` of a failed collective operation to a `ClusterError`."""
    try:
        yield
    except RuntimeError as error:
        raise ClusterError(
            "Another rank has stopped, or cannot be reached: see its output. "
            "Run this command again to resume from the last checkpoint."
        ) from error
