"""The residual U-Net of MinkowskiNet, defined once for every size and every engine."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from mpg.sparse import Grid, Stencil


@dataclass(frozen=True)
class Architecture:
    """The layer sizes of a U-Net.

    `planes` and `blocks` give each stage's channel count and number of residual blocks: first the
    encoder's, then the decoder's. Channel counts that are multiples of 16 run fastest.
    """

    stem_width: int
    stem_kernel: int
    planes: tuple[int, ...]
    blocks: tuple[int, ...]
    momentum: float = 0.1  # of batch normalisation, except where `block_momentum` applies
    block_momentum: float = 0.1  # in the two main layers of each residual block

    def __post_init__(self) -> None:
        object.__setattr__(self, "planes", tuple(self.planes))
        object.__setattr__(self, "blocks", tuple(self.blocks))
        if len(self.planes) != len(self.blocks) or len(self.planes) % 2:
            raise ValueError(
                f"planes and blocks must have the same even length; got {self.planes} and "
                f"{self.blocks}."
            )
        if self.stem_kernel not in (1, 3) or min([self.stem_width, *self.planes, *self.blocks]) < 1:
            raise ValueError(
                f"stem_kernel must be 1 or 3, and stem_width, planes and blocks must be positive; "
                f"got {self}."
            )

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that model files contain."""
        return {
            "stem_width": self.stem_width,
            "stem_kernel": self.stem_kernel,
            "planes": self.planes,
            "blocks": self.blocks,
            "momentum": self.momentum,
            "block_momentum": self.block_momentum,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Construct an architecture from the object that `to_json` returns."""
        return cls(
            stem_width=stored["stem_width"],
            stem_kernel=stored["stem_kernel"],
            planes=stored["planes"],
            blocks=stored["blocks"],
            momentum=stored["momentum"],
            block_momentum=stored["block_momentum"],
        )

    @property
    def level_count(self) -> int:
        """The number of times that the encoder halves the resolution."""
        return len(self.planes) // 2


RES16UNET34C = Architecture(
    stem_width=32,
    stem_kernel=3,
    planes=(32, 64, 128, 256, 256, 128, 96, 96),
    blocks=(2, 3, 4, 6, 2, 2, 2, 2),
    momentum=0.02,
)
SMALL = Architecture(
    stem_width=32,
    stem_kernel=1,
    planes=(32, 48, 64, 48, 32, 32),
    blocks=(1, 1, 1, 1, 1, 1),
)


class Layer(nn.Module):
    """A sparse convolution without bias, followed by batch normalisation and an optional ReLU."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stencil: Stencil,
        momentum: float,
        *,
        relu: bool = True,
    ) -> None:
        super().__init__()
        self.stencil, self.relu = stencil, relu
        # As in MinkowskiEngine, an upsampling kernel is initialised by its fan-out.
        fan = stencil.volume * (out_channels if stencil.target < stencil.source else in_channels)
        bound = fan**-0.5
        kernel = torch.empty(stencil.volume, in_channels, out_channels).uniform_(-bound, bound)
        self.kernel = nn.Parameter(kernel)
        self.norm = nn.BatchNorm1d(out_channels, momentum=momentum)

    def forward(self, features: Tensor, grid: Grid, residual: Tensor | None = None) -> Tensor:
        """Apply the layer to `features`, adding `residual` before the ReLU."""
        return grid.apply_layer(features, self.kernel, self.stencil, self.norm, residual, self.relu)


class ResidualBlock(nn.Module):
    """ResNet's basic block: two 3×3×3 layers and a shortcut connection."""

    def __init__(
        self, in_channels: int, out_channels: int, level: int, architecture: Architecture
    ) -> None:
        super().__init__()
        neighbourhood, pointwise = Stencil(level, level, 3), Stencil(level, level, 1)
        self.first = Layer(in_channels, out_channels, neighbourhood, architecture.block_momentum)
        self.second = Layer(out_channels, out_channels, neighbourhood, architecture.block_momentum)
        self.shortcut = None
        if in_channels != out_channels:
            self.shortcut = Layer(
                in_channels, out_channels, pointwise, architecture.momentum, relu=False
            )

    def forward(self, features: Tensor, grid: Grid) -> Tensor:
        """Apply the block to `features`, without changing their level."""
        residual = features if self.shortcut is None else self.shortcut(features, grid)
        return self.second(self.first(features, grid), grid, residual)


class Stage(nn.Module):
    """A strided layer that downsamples or upsamples by one level, followed by residual blocks."""

    def __init__(
        self, architecture: Architecture, index: int, in_channels: int, skip_channels: int
    ) -> None:
        super().__init__()
        width, level_count = architecture.planes[index], architecture.level_count
        if index < level_count:
            level, source, step_channels = index + 1, index, in_channels
        else:
            level, source, step_channels = (
                2 * level_count - index - 1,
                2 * level_count - index,
                width,
            )
        self.step = Layer(
            in_channels, step_channels, Stencil(source, level, 2), architecture.momentum
        )
        self.blocks = nn.ModuleList(
            ResidualBlock(
                width if block_index else step_channels + skip_channels, width, level, architecture
            )
            for block_index in range(architecture.blocks[index])
        )

    def forward(self, features: Tensor, grid: Grid, skip: Tensor | None = None) -> Tensor:
        """Resample `features`, concatenate the skip connection if given, and apply the blocks."""
        features = self.step(features, grid)
        if skip is not None:
            features = torch.cat([features, skip], dim=1)
        for block in self.blocks:
            features = block(features, grid)
        return features


class UNet(nn.Module):
    """A sparse residual U-Net that computes class logits for each voxel."""

    def __init__(self, architecture: Architecture, in_channels: int, class_count: int) -> None:
        super().__init__()
        self.architecture = architecture
        level_count, widths = (
            architecture.level_count,
            (architecture.stem_width, *architecture.planes),
        )
        stencil = Stencil(0, 0, architecture.stem_kernel)
        self.stem = Layer(in_channels, widths[0], stencil, architecture.momentum)
        self.encoder = nn.ModuleList(
            Stage(architecture, index, widths[index], skip_channels=0)
            for index in range(level_count)
        )
        self.decoder = nn.ModuleList(
            Stage(
                architecture,
                index,
                widths[index],
                skip_channels=widths[2 * level_count - index - 1],
            )
            for index in range(level_count, 2 * level_count)
        )
        self.head = nn.Linear(widths[-1], class_count)

    def forward(self, inputs: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        """Return the (N, K) logits and the (N, C) features before the head, as float32.

        `inputs` is (N, in_channels). All rows are in the order of the grid's coordinates.
        """
        expected_shape = (grid.voxel_count, self.stem.kernel.shape[1])
        if inputs.shape != expected_shape:
            raise ValueError(
                f"inputs must have the shape {expected_shape}; got {tuple(inputs.shape)}."
            )
        features = self.stem(grid.to_engine_layout(inputs), grid)
        skips = []
        for stage in self.encoder:
            skips.append(features)
            features = stage(features, grid)
        for stage in self.decoder:
            features = stage(features, grid, skips.pop())
        features = grid.from_engine_layout(features)
        return self.head(features), features
