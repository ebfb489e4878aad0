"""The U-Net, compared with outputs recorded from MinkowskiEngine 0.5.4's own modules.

To record them again, with MinkowskiEngine installed:

    PYTHONPATH=benchmarks python tests/method/test_minkowski_weights.py
"""

import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from mpg.errors import TrainingError
from mpg.method.minkowski_weights import load_minkowski_weights
from mpg.method.unet import RES16UNET34C, Architecture
from mpg.sparse import select_engine

RECORDING = Path(__file__).with_name("minkowski_recording.npz")
TINY = Architecture(4, 3, planes=(5, 16, 7, 3), blocks=(2, 1, 1, 1), momentum=0.02)


def generate_tensor(name, shape):
    """Return values that depend only on `name`, so that 38 million weights need no file."""
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if name.endswith("kernel"):
        values *= 3 / np.sqrt(np.prod(shape[:-1]))
    elif name.endswith(("weight", "running_var")):
        values = 1 + values / 2
    return torch.tensor(values, dtype=torch.int64 if name.endswith("tracked") else torch.float32)


def record_reference_outputs():
    from minkowski_unet import MinkowskiUNet

    rng = np.random.RandomState(0)
    voxels = rng.randint((0, -9, -20, -2), (2, 9, 5, 1), (300, 4))
    voxels = np.concatenate([voxels, [[0, 250_000, -250_000, 900], [1, -40, 33, 7]]])
    voxels = rng.permutation(np.unique(voxels, axis=0)).astype(np.int32)
    arrays = {"voxels": voxels}
    for label, architecture in [("paper", RES16UNET34C), ("tiny", TINY)]:
        network = MinkowskiUNet(architecture, 3, 13).train(architecture == TINY)
        state = {
            name: generate_tensor(name, tensor.shape)
            for name, tensor in network.state_dict().items()
        }
        network.load_state_dict(state)
        logits = network(generate_tensor("inputs", (len(voxels), 3)), torch.from_numpy(voxels))
        arrays[f"{label}_logits"] = logits.detach().numpy()
        arrays[f"{label}_layout"] = [
            " ".join(map(str, (n, *tensor.shape))) for n, tensor in state.items()
        ]
    logits.backward(generate_tensor("gradient", logits.shape))
    state_after_step = network.state_dict() | {
        name: tensor.grad for name, tensor in network.named_parameters()
    }
    arrays["tiny_after"] = torch.cat(
        [tensor.flatten() for tensor in state_after_step.values()]
    ).numpy()
    np.savez_compressed(RECORDING, **arrays)


@pytest.fixture(scope="module")
def recording():
    with np.load(RECORDING) as arrays:
        return dict(arrays)


def generate_weights(layout):
    return {
        name: generate_tensor(name, tuple(map(int, shape)))
        for name, *shape in map(str.split, layout)
    }


@pytest.fixture
def tiny_weights(recording):
    return generate_weights(recording["tiny_layout"])


def save_checkpoint(content, directory):
    torch.save(content, directory / "weights.pth")
    return directory / "weights.pth"


def compute_logits(network, recording, name, precision="fp32"):
    grid = select_engine(name, "cpu", precision).grid(torch.from_numpy(recording["voxels"]))
    return network(generate_tensor("inputs", (grid.voxel_count, 3)), grid)[0]


def compute_relative_error(actual, expected):
    expected = torch.as_tensor(expected)
    return (actual - expected).norm() / expected.norm()


def test_cpcm_checkpoint_reproduces_minkowski_logits(recording, tmp_path):
    state = {
        f"module.model.{name}": tensor
        for name, tensor in generate_weights(recording["paper_layout"]).items()
    }
    scores = {"mIoU": np.float64(66.3), "IoU": np.ones(13)}
    path = save_checkpoint({"model": state, "epoch": 179, "metric_dict": scores}, tmp_path)
    network = load_minkowski_weights(path).eval().requires_grad_(False)
    path.unlink()
    assert (
        compute_relative_error(
            compute_logits(network, recording, "torch"), recording["paper_logits"]
        )
        < 1e-5
    )
    assert (
        compute_relative_error(
            compute_logits(network, recording, "numba"), recording["paper_logits"]
        )
        < 1e-5
    )
    assert (
        compute_relative_error(
            compute_logits(network, recording, "numba", "auto"), recording["paper_logits"]
        )
        < 3e-2
    )


@pytest.mark.parametrize("name", ["torch", "numba"])
def test_training_step_reproduces_minkowski_gradients_and_statistics(
    recording, tiny_weights, tmp_path, name
):
    network = load_minkowski_weights(save_checkpoint(tiny_weights, tmp_path), TINY)
    logits = compute_logits(network, recording, name)
    logits.backward(generate_tensor("gradient", logits.shape))
    assert compute_relative_error(logits, recording["tiny_logits"]) < 1e-5

    chunks = torch.from_numpy(recording["tiny_after"]).split(
        [tensor.numel() for tensor in tiny_weights.values()]
    )
    state_after_step = {
        key: chunk.view_as(template) for (key, template), chunk in zip(tiny_weights.items(), chunks)
    }
    expected = load_minkowski_weights(
        save_checkpoint(state_after_step, tmp_path), TINY
    ).state_dict()
    actual = network.state_dict() | {key: tensor.grad for key, tensor in network.named_parameters()}
    for key in actual:
        assert (
            key.endswith("tracked") or compute_relative_error(actual[key], expected[key]) < 1e-4
        ), key


def test_load_accepts_common_checkpoint_layouts(tiny_weights, tmp_path):
    expected = load_minkowski_weights(save_checkpoint(tiny_weights, tmp_path), TINY).state_dict()
    save_file(tiny_weights, tmp_path / "a.safetensors")
    torch.save(
        {"state_dict": tiny_weights}, tmp_path / "b.pth", _use_new_zipfile_serialization=False
    )
    torch.save(
        {"model": {f"model.{name}": tensor for name, tensor in tiny_weights.items()}},
        tmp_path / "c.pth",
    )
    for name in ("a.safetensors", "b.pth", "c.pth"):
        actual = load_minkowski_weights(tmp_path / name, TINY).state_dict()
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bn1.bn.weight": None}, "has no bn1.bn.weight"),
        ({"conv0p1s1.kernel": torch.ones(125, 3, 4)}, r"has the shape \(125, 3, 4\)"),
        ({"block2.0.conv1.kernel": torch.ones(27, 16, 5)}, "block2.0.conv1.kernel has the shape"),
        ({"block2.1.conv1.kernel": torch.ones(27, 16, 16)}, "also has block2.1.conv1.kernel"),
        ({"final.bias": torch.full((1, 13), torch.nan)}, "no usable values in final.bias"),
    ],
)
def test_load_rejects_mismatched_architecture(tiny_weights, tmp_path, change, message):
    with pytest.raises(TrainingError, match=rf"weights\.pth .*{message}"):
        load_minkowski_weights(save_checkpoint(tiny_weights | change, tmp_path), TINY)


def test_load_rejects_missing_truncated_or_unrelated_file(tiny_weights, tmp_path):
    with pytest.raises(TrainingError, match="does not exist"):
        load_minkowski_weights(tmp_path / "weights.pth", TINY)
    with pytest.raises(TrainingError, match="no named tensors"):
        load_minkowski_weights(save_checkpoint([1, 2], tmp_path), TINY)
    path = save_checkpoint(tiny_weights, tmp_path)
    for content in (path.read_bytes()[:9000], b"", b"x,y,z\n"):
        path.write_bytes(content)
        with pytest.raises(TrainingError, match=r"weights\.pth is damaged"):
            load_minkowski_weights(path, TINY)


def test_load_executes_no_pickled_code(tiny_weights, tmp_path):
    class CodeExecutingObject:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(TrainingError, match="more than tensors"):
        load_minkowski_weights(
            save_checkpoint({"model": tiny_weights, "config": CodeExecutingObject()}, tmp_path),
            TINY,
        )
    assert not (tmp_path / "ran").exists()


if __name__ == "__main__":
    record_reference_outputs()
