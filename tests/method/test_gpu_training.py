"""Training on a real GPU, compared with the CPU. These tests skip without one."""

from dataclasses import replace

import pytest
import torch

from mpg.method import batches
from mpg.method.batches import BatchSampler
from mpg.method.objective import compute_objective
from mpg.method.recipes import STANDARD
from mpg.method.training import Trainer
from mpg.sparse import select_engine

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no GPU")

CLASS_IDS = list(range(1, 10))
RECIPE = replace(STANDARD, steps=(6, 6), voxels_per_crop=8000)  # each crop is the whole block


@pytest.mark.parametrize("storage_fraction", [0.25, 0], ids=["on device", "on host"])
@pytest.mark.parametrize("allows_shortcuts", [True, False])
def test_loss_matches_cpu_without_synchronising(
    blocks, monkeypatch, storage_fraction, allows_shortcuts
):
    monkeypatch.setattr(batches, "STORAGE_FRACTION", storage_fraction)
    recipe, results = replace(RECIPE, allows_shortcuts=allows_shortcuts), []
    for engine in (select_engine("torch", "cpu"), select_engine("triton")):
        model = Trainer(blocks, CLASS_IDS, recipe, engine).model
        model.promote_student()
        batch = BatchSampler(blocks, model.encoding, recipe, [0], engine).sample_batch(masked=True)
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss = compute_objective(model, batch, recipe, ramp_weight=1).loss
            loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        results.append((loss.item(), model.student.network.head.weight.grad.cpu()))
    (expected_loss, expected_gradient), (loss, gradient) = results
    assert loss == pytest.approx(expected_loss, rel=0.02)
    assert (gradient - expected_gradient).norm() < 0.15 * expected_gradient.norm()


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
def test_checkpoint_resumes_on_other_device(blocks, tmp_path, devices):
    first, second = (
        Trainer(blocks, CLASS_IDS, RECIPE, select_engine(device=device)) for device in devices
    )
    next(report for report in first if report.stage == 2)
    first.step = 3
    first.save_checkpoint(tmp_path / "checkpoint.safetensors")
    assert second.load_checkpoint(tmp_path / "checkpoint.safetensors")
    assert list(second)[-1].step == 12
