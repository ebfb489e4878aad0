"""The size of a batch on GPUs with given properties."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mpg.method import gpu_batches
from mpg.method.recipes import STANDARD, create_paper_recipe
from mpg.method.unet import UNet
from mpg.sparse import Engine, Grid

PAPER = create_paper_recipe(10**6, 0.001)


@pytest.fixture
def fit_batch(monkeypatch):
    """Return a function that gives the crop count and the crop size for a described GPU."""

    def fit_batch(recipe, processors=132, free_bytes=80e9, voxels=10**7, dtype=torch.bfloat16):
        properties = SimpleNamespace(multi_processor_count=processors)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        monkeypatch.setattr(gpu_batches, "measure_free_bytes", lambda device: free_bytes)
        with torch.device("meta"):
            network = UNet(recipe.architecture, 3, 2)
        engine = Engine("triton", torch.device("cuda"), dtype, Grid)
        fitted = gpu_batches.fit_batch_to_device(recipe, network, engine, voxels)
        assert fitted == replace(
            recipe, crop_count=fitted.crop_count, voxels_per_crop=fitted.voxels_per_crop
        )
        return fitted.crop_count, fitted.voxels_per_crop

    return fit_batch


def test_crop_count_grows_with_gpu_within_its_memory_and_training_data(fit_batch):
    crop_count, crop_size = fit_batch(STANDARD)
    assert crop_size == STANDARD.voxels_per_crop
    assert STANDARD.crop_count < fit_batch(STANDARD, processors=24)[0] < crop_count / 4
    assert STANDARD.crop_count < fit_batch(STANDARD, free_bytes=1e9)[0] < crop_count / 2
    assert fit_batch(STANDARD, voxels=10 * crop_size) == (10, crop_size)


def test_batch_is_unchanged_for_paper_and_in_fp32(fit_batch):
    assert fit_batch(PAPER) == (4, 80_000)
    assert fit_batch(STANDARD, dtype=torch.float32)[0] == STANDARD.crop_count


def test_crops_shrink_in_little_memory(fit_batch):
    crop_count, crop_size = fit_batch(PAPER, free_bytes=4e9)
    assert crop_count == 4 and 5000 < crop_size < 40_000
