"""The forward pass of DINOv2-small, on several images' tokens at once.

The `transformers` model takes seconds to import, and needs images of equal token counts.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from mpg.imaging.cameras import TOKEN_PIXELS
from mpg.imaging.feature_store import CHANNEL_COUNT

LAYER_COUNT, HEAD_COUNT = 12, 6
POSITION_GRID_SIDE = 37  # in tokens, of the images that it was trained on
NORM_EPSILON = 1e-6


class Dinov2:
    """A vision transformer, whose `weights` have the names of the hub's checkpoint."""

    def __init__(self, weights: Mapping[str, Tensor], device: torch.device) -> None:
        self.device = device
        self._weights = {name: tensor.to(device, torch.float32) for name, tensor in weights.items()}

    def embed_image(self, pixels: Tensor, token_indices: Tensor) -> Tensor:
        """Return the (1 + T, C) class token and embedded tokens of normalised (H, W, 3) `pixels`.

        `token_indices` selects T of the image's tokens, counted row by row.
        """
        patches = pixels.unfold(0, TOKEN_PIXELS, TOKEN_PIXELS).unfold(1, TOKEN_PIXELS, TOKEN_PIXELS)
        positions = self._weights["embeddings.position_embeddings"][0]
        trained_grid = positions[1:].T.view(1, -1, POSITION_GRID_SIDE, POSITION_GRID_SIDE)
        grid = functional.interpolate(trained_grid, patches.shape[:2], mode="bicubic")
        tokens = self._apply_linear(
            patches.flatten(2).flatten(0, 1)[token_indices],
            "embeddings.patch_embeddings.projection",
        )
        class_token = self._weights["embeddings.cls_token"][0] + positions[:1]
        return torch.cat([class_token, tokens + grid[0].flatten(1).T[token_indices]])

    def transform_sequences(self, sequences: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the last layer's output for each of the (T, C) `sequences`, whose T may differ.

        They are concatenated without padding. Only attention treats them separately.
        """
        tokens, lengths = torch.cat(list(sequences)), [len(sequence) for sequence in sequences]
        for layer in (f"encoder.layer.{index}" for index in range(LAYER_COUNT)):
            update = self._apply_norm(tokens, f"{layer}.norm1")
            update = self._apply_attention(update, lengths, f"{layer}.attention")
            tokens.addcmul_(update, self._weights[f"{layer}.layer_scale1.lambda1"])
            update = self._apply_norm(tokens, f"{layer}.norm2")
            update = functional.gelu(self._apply_linear(update, f"{layer}.mlp.fc1"))
            update = self._apply_linear(update, f"{layer}.mlp.fc2")
            tokens.addcmul_(update, self._weights[f"{layer}.layer_scale2.lambda1"])
        return self._apply_norm(tokens, "layernorm").split(lengths)

    def _apply_attention(self, tokens: Tensor, lengths: list[int], name: str) -> Tensor:
        """Return multi-head self-attention within each run of `lengths` rows of (T, C) `tokens`."""
        queries, keys, values = (
            self._apply_linear(tokens, f"{name}.attention.{role}")
            .view(1, len(tokens), HEAD_COUNT, -1)
            .transpose(1, 2)
            .split(lengths, dim=2)
            for role in ("query", "key", "value")
        )
        heads = map(functional.scaled_dot_product_attention, queries, keys, values)
        attended = torch.cat([output[0].transpose(0, 1) for output in heads])
        return self._apply_linear(attended.flatten(1), f"{name}.output.dense")

    def _apply_linear(self, tokens: Tensor, name: str) -> Tensor:
        """Apply the linear layer `name`. A convolution's kernel counts as a matrix."""
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return functional.linear(tokens, weight.flatten(1), bias)

    def _apply_norm(self, tokens: Tensor, name: str) -> Tensor:
        """Apply the layer normalisation `name`."""
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return functional.layer_norm(tokens, [CHANNEL_COUNT], weight, bias, NORM_EPSILON)
