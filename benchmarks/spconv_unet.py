"""The U-Net on spconv-triton's convolutions, as the baseline of the GPU benchmark."""

import spconv_triton.pytorch as spconv
import torch
from torch import Tensor, nn

from mpg.method.unet import Layer, UNet
from mpg.sparse import Grid, Stencil


class SpconvGrid(Grid):
    """Runs each layer of a `UNet` as a spconv module, followed by torch's batch norm and ReLU."""

    def __init__(self, coordinates: Tensor, modules: dict[Tensor, nn.Module]) -> None:
        super().__init__(coordinates, torch.float16)  # spconv's mixed precision
        *_, batch_size, x, y, z = (coordinates.amax(dim=0) + 1).tolist()
        shape = [size + -size % 16 for size in (x, y, z)]  # or the strides would drop voxels
        features = coordinates.new_empty((len(coordinates), 1), dtype=self.dtype)
        self._levels = {0: spconv.SparseConvTensor(features, coordinates, shape, batch_size)}
        self._modules = modules

    def convolve(self, features: Tensor, kernel: Tensor, stencil: Stencil) -> Tensor:
        """Apply the module that stands for `kernel`, reusing the maps of earlier layers."""
        with torch.autocast("cuda", self.dtype):
            output = self._modules[kernel](self._levels[stencil.source].replace_feature(features))
        self._levels[stencil.target] = output
        return output.features


def create_spconv_modules(network: UNet) -> dict[Tensor, nn.Module]:
    """Return a spconv module of the same shape for each convolution kernel of `network`."""
    layers = (module for module in network.modules() if isinstance(module, Layer))
    return {layer.kernel: _create_module(layer).to(layer.kernel.device) for layer in layers}


def _create_module(layer: Layer) -> nn.Module:
    """Return the submanifold, strided or inverse convolution that `layer` needs."""
    (source, target, size), (_, *channels) = layer.stencil, layer.kernel.shape
    options = {"bias": False, "indice_key": f"{min(source, target)}-{size}"}
    if source == target:
        return spconv.SubMConv3d(*channels, size, **options)
    if source < target:
        return spconv.SparseConv3d(*channels, size, stride=2, **options)
    return spconv.SparseInverseConv3d(*channels, size, **options)
