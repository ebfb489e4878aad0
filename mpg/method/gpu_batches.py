"""The size of the batches on a GPU, and their preparation while it runs the previous step."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from mpg.method.recipes import Recipe
from mpg.method.unet import Layer
from mpg.sparse import Engine

MIN_CROP_VOXELS = 500
BYTES_PER_ACTIVATION = 24  # three views, each keeping a layer's input and output for backward
# With this many in a view, a GPU takes about as long to run a step as the host takes to launch it.
ACTIVATIONS_PER_MULTIPROCESSOR = 1_000_000

Value = TypeVar("Value")


def measure_free_bytes(device: torch.device) -> int:
    """Return the free memory of the CUDA `device`, including that in torch's cache."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def fit_batch_to_device(
    recipe: Recipe, network: nn.Module, engine: Engine, total_voxel_count: int
) -> Recipe:
    """Return `recipe` with a batch that keeps a CUDA GPU busy, in half of its free memory.

    The batch grows to at most the `total_voxel_count` of the training data, and only in bf16:
    without tensor cores, a larger batch would make a step slower.
    """
    device = engine.device
    if device.type != "cuda":
        return recipe
    layers = (module for module in network.modules() if isinstance(module, Layer))
    # On surfaces, each level has about a quarter of the voxels of the previous one.
    activation_count = sum(layer.norm.num_features / 4**layer.stencil.target for layer in layers)
    max_voxel_count = measure_free_bytes(device) / 2 / BYTES_PER_ACTIVATION / activation_count
    crop_count = recipe.crop_count
    if recipe.allows_shortcuts and engine.dtype == torch.bfloat16:
        processor_count = torch.cuda.get_device_properties(device).multi_processor_count
        voxel_count = processor_count * ACTIVATIONS_PER_MULTIPROCESSOR / activation_count
        voxel_count = min(voxel_count, max_voxel_count, total_voxel_count)
        crop_count = max(crop_count, int(voxel_count / recipe.voxels_per_crop))
    crop_size = min(recipe.voxels_per_crop, max(MIN_CROP_VOXELS, int(max_voxel_count / crop_count)))
    return replace(recipe, crop_count=crop_count, voxels_per_crop=crop_size)


class PreparationStream:
    """Prepares batches on a second CUDA stream, where waiting does not include the last step.

    On other devices, it does nothing.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._last_batch: object = None

    def prepare_batch(self, create_batch: Callable[[], Value]) -> Value:
        """Return the result of `create_batch`, valid on the current stream until the next call."""
        if self._stream is None:
            return create_batch()
        with torch.cuda.stream(self._stream):
            batch = create_batch()
        main_stream = torch.cuda.current_stream(self._stream.device)
        main_stream.wait_stream(self._stream)
        # The last batch's memory may be reused only after the step that reads it has finished.
        self._stream.wait_stream(main_stream)
        self._last_batch = batch
        return batch
