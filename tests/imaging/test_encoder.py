"""The image encoder with its real weights: against `transformers`, and in batches."""

import numpy as np
import pytest
import torch
from transformers import Dinov2Model

from mpg.imaging import encoder
from mpg.imaging.dinov2 import Dinov2
from mpg.imaging.encoder import PIXEL_DEVIATION, PIXEL_MEAN, ImageEncoder
from mpg.imaging.rendering import BACKGROUND
from mpg.imaging.weights import fetch_weights


@pytest.fixture(scope="module")
def images():
    """Return images of 15, 8, 3 and 0 drawn tokens."""
    generator = np.random.default_rng(0)
    shapes = [(42, 70, 3), (56, 28, 3), (28, 42, 3), (14, 14, 3)]
    images = [generator.random(shape, np.float32) for shape in shapes]
    images[2][:14] = images[3][:] = BACKGROUND
    return images


@pytest.fixture(scope="module")
@torch.no_grad()
def expected_tokens(images):
    """Return each image's tokens from the reference implementation, one image at a time."""
    model, grids = Dinov2Model.from_pretrained(fetch_weights()).eval(), []
    for image in images:
        is_drawn = image[::14, ::14, 0] != BACKGROUND
        pixels = torch.from_numpy((image - PIXEL_MEAN) / PIXEL_DEVIATION).permute(2, 0, 1)
        inputs = model.embeddings(pixels[None])[:, np.append(True, is_drawn)]
        grids.append(np.zeros((*is_drawn.shape, inputs.shape[2]), np.float32))
        grids[-1][is_drawn] = model.layernorm(model.encoder(inputs).last_hidden_state)[0, 1:]
    return grids


def test_encode_images_matches_transformers_on_the_default_device(images, expected_tokens):
    actual_tokens = ImageEncoder(fetch_weights()).encode_images(images)
    for actual, expected in zip(actual_tokens, expected_tokens, strict=True):
        assert np.linalg.norm(actual - expected) <= 0.05 * np.linalg.norm(expected)  # for bf16


@pytest.mark.parametrize(
    ("max_batch_size", "expected_sizes"),
    [(4, [4]), (3, [4, 2, 2]), (0, [4, 2, 1, 1, 1, 1, 1])],
)
def test_encode_images_halves_batches_then_leaves_a_full_gpu(
    images, expected_tokens, monkeypatch, max_batch_size, expected_sizes
):
    gpu = torch.device("cpu", 1)  # computes on the CPU, but is not equal to it
    monkeypatch.setattr(encoder, "select_dense_backend", lambda _: (gpu, torch.float32))
    image_encoder, batch_sizes = ImageEncoder(fetch_weights()), []

    def transform_sequences(model, sequences, transform=Dinov2.transform_sequences):
        batch_sizes.append(len(sequences))
        if model.device == gpu and len(sequences) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return transform(model, sequences)

    monkeypatch.setattr(Dinov2, "transform_sequences", transform_sequences)
    for actual, expected in zip(image_encoder.encode_images(images), expected_tokens, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert batch_sizes == expected_sizes
