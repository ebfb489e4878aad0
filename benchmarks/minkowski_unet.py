"""The U-Net built from MinkowskiEngine's own modules, with MinkowskiNet's parameter names.

It is the baseline of the engine benchmark, and the source of the tests' reference outputs.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mpg.method.unet import Architecture
from mpg.sparse.minkowski_engine import import_minkowski

ME = import_minkowski()


class MinkowskiUNet(nn.Module):
    """The equivalent of `mpg.method.unet.UNet` for the same `Architecture`."""

    def __init__(self, architecture: Architecture, in_channels: int, class_count: int) -> None:
        super().__init__()
        self.architecture = architecture
        level_count, width = architecture.level_count, architecture.stem_width
        self.relu = ME.MinkowskiReLU(inplace=True)
        self.conv0p1s1 = _create_convolution(in_channels, width, architecture.stem_kernel)
        self.bn0 = self._create_norm(width)
        self.stages: list[tuple[nn.Module, ...]] = []
        skip_widths = []
        for index, planes in enumerate(architecture.planes):
            if index < level_count:
                skip_widths.append(width)
                number, stride, step_width, block_input_width = (
                    f"{index + 1}",
                    2**index,
                    width,
                    width,
                )
                step = _create_convolution(width, width, 2, stride=2)
            else:
                number, stride, step_width = f"tr{index}", 2 ** (2 * level_count - index), planes
                block_input_width = planes + skip_widths.pop()
                step = ME.MinkowskiConvolutionTranspose(width, planes, 2, stride=2, dimension=3)
            widths = [block_input_width] + [planes] * (architecture.blocks[index] - 1)
            stage = {
                f"conv{number}p{stride}s2": step,
                f"bn{number}": self._create_norm(step_width),
                f"block{index + 1}": nn.Sequential(
                    *(self._create_block(w, planes) for w in widths)
                ),
            }
            for name, module in stage.items():
                self.add_module(name, module)
            self.stages.append(tuple(stage.values()))
            width = planes
        self.final = ME.MinkowskiConvolution(width, class_count, 1, bias=True, dimension=3)

    def forward(self, inputs: Tensor, coordinates: Tensor) -> Tensor:
        """Return the (N, K) logits of (N, C) `inputs` at (N, 4) `coordinates`."""
        manager = ME.CoordinateManager(3, torch.get_num_threads(), ME.CoordinateMapType.CPU)
        voxels = ME.SparseTensor(inputs, coordinates, coordinate_manager=manager)
        voxels = self.relu(self.bn0(self.conv0p1s1(voxels)))
        skips = []
        for index, (step, norm, blocks) in enumerate(self.stages):
            resampled = self.relu(norm(step(voxels)))
            if index < self.architecture.level_count:
                skips.append(voxels)
            else:
                resampled = ME.cat(resampled, skips.pop())
            voxels = blocks(resampled)
        return self.final(voxels).F

    def _create_norm(self, width: int) -> Any:
        """Return a batch norm for `width` channels."""
        return ME.MinkowskiBatchNorm(width, momentum=self.architecture.momentum)

    def _create_block(self, in_channels: int, out_channels: int) -> Any:
        """Return a residual block, with a projection shortcut if the channel counts differ."""
        from MinkowskiEngine.modules.resnet_block import BasicBlock

        shortcut = None
        if in_channels != out_channels:
            shortcut = nn.Sequential(
                _create_convolution(in_channels, out_channels, 1), self._create_norm(out_channels)
            )
        momentum = self.architecture.block_momentum
        return BasicBlock(
            in_channels, out_channels, downsample=shortcut, bn_momentum=momentum, dimension=3
        )


def _create_convolution(in_channels: int, out_channels: int, size: int, stride: int = 1) -> Any:
    """Return a 3D convolution without bias."""
    return ME.MinkowskiConvolution(in_channels, out_channels, size, stride=stride, dimension=3)
