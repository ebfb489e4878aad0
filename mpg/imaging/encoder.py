"""DINOv2 as a function from images to grids of tokens. Importing this module loads torch."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from mpg.errors import WeightsError, is_gpu_memory_error
from mpg.imaging.cameras import TOKEN_PIXELS
from mpg.imaging.dinov2 import Dinov2
from mpg.imaging.feature_store import CHANNEL_COUNT
from mpg.imaging.rendering import BACKGROUND
from mpg.imaging.weights import DAMAGE_MESSAGE, FILE_NAMES
from mpg.sparse import select_dense_backend

# ImageNet's channel statistics, with which DINOv2 was trained.
PIXEL_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
PIXEL_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
GPU_BATCH_IMAGES = 16  # of up to 1,300 tokens, which take about 25 MB an image
CPU = torch.device("cpu")


class ImageEncoder:
    """Runs on the device and in the precision that training would use."""

    def __init__(self, weights_directory: Path, device: str = "auto") -> None:
        """Load the weights. Raises `WeightsError` if they are damaged or of another model."""
        self._device, self._dtype = select_dense_backend(device)
        self._batch_size = 1 if self._device == CPU else GPU_BATCH_IMAGES  # 1 suits a CPU's cache
        self._model: Dinov2 | None = None
        try:
            self._weights = load_file(weights_directory / FILE_NAMES[1])
            # One token reads every tensor, and so checks its name and shape.
            image = np.zeros((TOKEN_PIXELS, TOKEN_PIXELS, 3), np.float32)
            _encode_batch(Dinov2(self._weights, CPU), [image])
        except (OSError, KeyError, RuntimeError, SafetensorError) as error:
            raise WeightsError(DAMAGE_MESSAGE.format(directory=weights_directory)) from error

    def encode_images(self, images: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the (H / 14, W / 14, CHANNEL_COUNT) float32 tokens of each (H, W, 3) image.

        Tokens that show only `BACKGROUND` are not encoded, and are zero. If the GPU runs out of
        memory, batches are halved; if one image does not fit, the rest are encoded on the CPU.
        """
        while batch := images[: self._batch_size]:
            try:
                self._model = self._model or Dinov2(self._weights, self._device)
                uses_bfloat16 = self._dtype == torch.bfloat16
                with torch.autocast(self._device.type, torch.bfloat16, uses_bfloat16):
                    grids = _encode_batch(self._model, batch)
            except RuntimeError as error:
                if self._device == CPU or not is_gpu_memory_error(error):
                    raise
                if len(batch) == 1:
                    self._device, self._dtype, self._model = CPU, torch.float32, None
                self._batch_size = max(len(batch) // 2, 1)
            else:
                images = images[len(batch) :]
                yield from grids


def _encode_batch(model: Dinov2, images: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Normalise the images, and return the last layer's tokens without the class tokens."""
    masks, sequences = [], []
    for colours in images:
        grid_shape = (len(colours) // TOKEN_PIXELS, TOKEN_PIXELS, -1, TOKEN_PIXELS * 3)
        masks.append((colours != BACKGROUND).reshape(grid_shape).any(axis=(1, 3)))
        operands = colours, PIXEL_MEAN, PIXEL_DEVIATION, np.flatnonzero(masks[-1])
        pixels, mean, deviation, indices = (torch.from_numpy(a).to(model.device) for a in operands)
        sequences.append(model.embed_image((pixels - mean) / deviation, indices))
    grids = [np.zeros((*is_drawn.shape, CHANNEL_COUNT), np.float32) for is_drawn in masks]
    for grid, is_drawn, tokens in zip(grids, masks, model.transform_sequences(sequences)):
        grid[is_drawn] = tokens[1:].cpu().numpy()
    return grids
