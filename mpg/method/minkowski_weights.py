"""Loading of Res16UNet weights that were trained with MinkowskiEngine 0.5, such as CPCM's."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from mpg.errors import TrainingError
from mpg.method.unet import RES16UNET34C, Architecture, Layer, UNet

# Checkpoints store their metrics as NumPy values, pickled under these names in NumPy 1 and 2.
_NUMPY_NAMES = [
    "numpy.dtype",
    "numpy.ndarray",
    *(
        f"numpy.{package}.multiarray.{name}"
        for package in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    ),
]


def load_minkowski_weights(path: Path, architecture: Architecture = RES16UNET34C) -> UNet:
    """Load the network in a safetensors or torch file, with the file's input and class counts.

    Only tensors and plain values are read. Raises `TrainingError` if the file is missing, is
    damaged, would execute code or does not match `architecture`.
    """
    tensors = _read_tensors(path)

    def pop_tensor(name: str, *shape: int) -> Tensor:
        """Remove and return tensor `name`, which must match `shape` (-1 matches any size)."""
        tensor = tensors.pop(name, None)
        if tensor is None:
            raise _create_mismatch_error(path, f"it has no {name}")
        padded_shape = (1,) * (len(shape) - tensor.dim()) + tuple(tensor.shape)
        sizes_match = all(expected in (-1, size) for size, expected in zip(padded_shape, shape))
        if len(padded_shape) != len(shape) or not sizes_match:
            raise _create_mismatch_error(path, f"its {name} has the shape {tuple(tensor.shape)}")
        if not tensor.numel() or not tensor.isfinite().all():
            raise TrainingError(f"{path.name} has no usable values in {name}. Choose another file.")
        return tensor.reshape(padded_shape)

    stem = pop_tensor("conv0p1s1.kernel", architecture.stem_kernel**3, -1, architecture.stem_width)
    head = pop_tensor("final.kernel", architecture.planes[-1], -1)
    tensors["conv0p1s1.kernel"] = stem
    network = UNet(architecture, in_channels=stem.shape[1], class_count=head.shape[1])
    network.head.load_state_dict(
        {"weight": head.T, "bias": pop_tensor("final.bias", 1, head.shape[1])[0]}
    )
    for layer, convolution, norm in _list_named_layers(network):
        state = {"kernel": pop_tensor(f"{convolution}.kernel", *layer.kernel.shape)}
        for name, template in layer.norm.state_dict().items():
            state[f"norm.{name}"] = pop_tensor(f"{norm}.bn.{name}", *template.shape)
        layer.load_state_dict(state)
    if unused_names := [name for name in tensors if name.startswith(("block", "conv", "bn"))]:
        raise _create_mismatch_error(path, f"it also has {unused_names[0]}")
    return network


def _list_named_layers(network: UNet) -> list[tuple[Layer, str, str]]:
    """Return each layer with MinkowskiNet's names for its convolution and its batch norm."""
    layers = [(network.stem, "conv0p1s1", "bn0")]
    stages: list[Any] = [*network.encoder, *network.decoder]
    for index, stage in enumerate(stages):
        source, target, _ = stage.step.stencil
        suffix = f"{index + 1}" if target > source else f"tr{index}"
        layers.append((stage.step, f"conv{suffix}p{2**source}s2", f"bn{suffix}"))
        for block_index, block in enumerate(stage.blocks):
            name = f"block{index + 1}.{block_index}"
            layers.append((block.first, f"{name}.conv1", f"{name}.norm1"))
            layers.append((block.second, f"{name}.conv2", f"{name}.norm2"))
            if block.shortcut is not None:
                layers.append((block.shortcut, f"{name}.downsample.0", f"{name}.downsample.1"))
    return layers


class _PlaceholderObject:
    """Replaces an unneeded object during unpickling, so that none of its code runs."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the file's named tensors, without the nesting and prefixes of training scripts."""
    content: object
    try:
        if path.suffix == ".safetensors":
            content = load_file(path)
        else:
            with torch.serialization.safe_globals(
                [(_PlaceholderObject, name) for name in _NUMPY_NAMES]
            ):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError as error:
        raise TrainingError(f"{path} does not exist. Check the path.") from error
    except Exception as error:  # A damaged file can raise any type of exception.
        raise TrainingError(
            f"{path.name} is damaged, or contains more than tensors and plain values. "
            "Save the network's state_dict alone, and load that."
        ) from error
    for key in ("model", "state_dict"):
        if isinstance(content, dict) and key in content:
            content = content[key]
    if not isinstance(content, dict):
        raise _create_mismatch_error(path, "it contains no named tensors")
    return {
        str(name).removeprefix("module.").removeprefix("model."): tensor
        for name, tensor in content.items()
        if isinstance(tensor, Tensor)
    }


def _create_mismatch_error(path: Path, reason: str) -> TrainingError:
    """Return the error for a file whose tensors do not match the architecture."""
    return TrainingError(
        f"{path.name} is not this Res16UNet: {reason}. Choose a checkpoint of the same network."
    )
