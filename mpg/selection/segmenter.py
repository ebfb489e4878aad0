"""SAM 2.1 as a function from an image and clicks to masks. Importing this module loads torch."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from transformers import Sam2Model
from transformers.utils import logging

from mpg.errors import WeightsError, is_gpu_memory_error
from mpg.imaging.encoder import PIXEL_DEVIATION, PIXEL_MEAN
from mpg.imaging.weights import DAMAGE_MESSAGE
from mpg.selection.prompts import Prompts, ScoredMask
from mpg.sparse import select_dense_backend

INPUT_PIXELS = 1024  # the side of the square to which an image is stretched


class Segmenter:
    """Encodes an image once, which takes seconds on a CPU, and then answers prompts quickly."""

    def __init__(self, weights_directory: Path, device: str = "auto") -> None:
        """Load the weights. Raises `WeightsError` if they are damaged or of another model."""
        logging.disable_progress_bar()
        logging.set_verbosity_error()  # The checkpoint also holds unused weights for video.
        try:
            loaded: Any = Sam2Model.from_pretrained(
                weights_directory,
                local_files_only=True,
                use_safetensors=True,
                output_loading_info=True,
            )
            model, loading_info = loaded
            if loading_info["missing_keys"]:
                raise ValueError("another model")
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise WeightsError(DAMAGE_MESSAGE.format(directory=weights_directory)) from error
        self._model: Any = model
        self._device, _ = select_dense_backend(device)
        self._embeddings: list[torch.Tensor] = []

    def encode_image(
        self, colours: np.ndarray, check_cancelled: Callable[[], None] = lambda: None
    ) -> None:
        """Make (H, W, 3) `colours`, from 0 to 1, the image that `predict_masks` refers to.

        `check_cancelled` is called before each layer, and may raise to keep the previous image.
        If the GPU runs out of memory, this and every later image is encoded on the CPU.
        """
        pixels = torch.from_numpy((colours - PIXEL_MEAN) / PIXEL_DEVIATION).permute(2, 0, 1)
        pixels = torch.nn.functional.interpolate(pixels[None], INPUT_PIXELS, mode="bilinear")
        with ExitStack() as hooks:
            for block in self._model.vision_encoder.backbone.blocks:
                hooks.enter_context(block.register_forward_pre_hook(lambda *_: check_cancelled()))
            try:
                self._embeddings = self._run_encoder(pixels)
            except RuntimeError as error:
                if not is_gpu_memory_error(error):
                    raise
                self._device = torch.device("cpu")
                self._embeddings = self._run_encoder(pixels)

    @torch.no_grad()
    def predict_masks(self, prompts: Prompts, shape: tuple[int, int]) -> list[ScoredMask]:
        """Return the three masks that `prompts` may mean, with the image scaled to `shape`."""
        pixels = np.array([prompt.pixel for prompt in prompts]) * INPUT_PIXELS / shape
        labels = [int(prompt.is_included) for prompt in prompts]
        output = self._model(
            image_embeddings=self._embeddings,
            input_points=torch.tensor([[pixels[:, ::-1].tolist()]], device=self._device),
            input_labels=torch.tensor([[labels]], device=self._device),
        )
        logits = torch.nn.functional.interpolate(output.pred_masks[0], shape, mode="bilinear")
        return list(
            map(ScoredMask, (logits[0] > 0).cpu().numpy(), output.iou_scores[0, 0].tolist())
        )

    def _run_encoder(self, pixels: torch.Tensor) -> list[torch.Tensor]:
        """Return the feature maps of (1, 3, INPUT_PIXELS, INPUT_PIXELS) normalised `pixels`."""
        return self._model.to(self._device).get_image_embeddings(pixels.to(self._device))
