"""The U-Net: an encoder from 1/2 to 1/16 resolution, and a decoder that ends in a full-resolution score map."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STRIDES = (4, 8, 16)  # px, of the levels that descriptors sample; images are padded to a multiple of the last
CONTRAST_FLOOR = 0.02  # grey levels in 0-1; flatter regions are not amplified further


class Pyramid(NamedTuple):
    levels: list[Tensor]  # (B, C, H / stride, W / stride) for each of STRIDES
    logits: Tensor  # (B, H, W); the score map M is its sigmoid


def normalise_contrast(grey: Tensor) -> Tensor:
    """Zero mean and unit deviation within about 40 px, for images (B, 1, H, W)."""
    # Averaging whole rows first vectorises, which pooling one channel does not.
    rows = torch.cat([x.unflatten(2, (-1, 8)).mean(3) for x in (grey, grey * grey)], 1)
    moments = F.avg_pool2d(rows, (1, 8))
    mean, square = F.avg_pool2d(moments, 5, 1, 2, count_include_pad=False).split(1, 1)
    gain = ((square - mean * mean).clamp_min(0) + CONTRAST_FLOOR**2).rsqrt()
    offset, gain = F.interpolate(torch.cat([-mean * gain, gain], 1), scale_factor=8.0, mode="bilinear").split(1, 1)
    return torch.addcmul(offset, grey, gain)


class ConvNorm(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__(nn.Conv2d(inputs, outputs, kernel, stride, 1, bias=False), nn.BatchNorm2d(outputs))

    def fold(self) -> None:
        """Merge the normalisation into the convolution, for inference."""
        self[0] = nn.utils.fuse_conv_bn_eval(self[0], self[1])  # type: ignore[type-var, arg-type]
        del self[1]


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(ConvNorm(channels, channels), nn.ReLU(inplace=True), ConvNorm(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(x).relu_()


def _level(inputs: int, outputs: int, blocks: int) -> nn.Sequential:
    # An even kernel keeps each level centred on the pixels below it.
    return nn.Sequential(
        ConvNorm(inputs, outputs, 4, 2), nn.ReLU(inplace=True), *(Residual(outputs) for _ in range(blocks))
    )


class UNet(nn.Module):
    def __init__(self, channels: tuple[int, ...], blocks: tuple[int, ...], decoder: int = 16) -> None:
        super().__init__()
        self.stem: nn.Module = nn.Conv2d(1, channels[0], 4, 2, 1)
        self.encoder = nn.ModuleList(map(_level, channels[:-1], channels[1:], blocks, strict=True))
        self.lateral = nn.ModuleList(nn.Conv2d(width, decoder, 1) for width in channels[2:])
        self.skip: nn.Module = nn.Conv2d(channels[1], decoder, 3, padding=1)
        self.score_quarter = nn.Conv2d(decoder, 16, 3, padding=1)
        self.score_half: nn.Module = nn.Conv2d(channels[0], 16, 4, 2, 1)

    def first_level(self, x: Tensor) -> Tensor:
        return self.stem(x.to(self.score_quarter.weight.dtype, memory_format=torch.channels_last)).relu_()

    def features(self, levels: list[Tensor]) -> list[Tensor]:
        """Of the encoded levels, those that descriptors sample."""
        return levels[1:]

    def encode(self, grey: Tensor) -> list[Tensor]:
        """The levels at 1/2 and at each of STRIDES, for images (B, 1, H, W) in 0-1."""
        levels = [self.first_level(normalise_contrast(grey))]
        for level in self.encoder:
            levels.append(level(levels[-1]))
        return levels

    def decode(self, levels: list[Tensor]) -> Tensor:
        half, quarter, eighth, sixteenth = levels
        x = self.lateral[0](eighth) + F.interpolate(self.lateral[1](sixteenth), scale_factor=2.0)
        x = (self.skip(quarter) + F.interpolate(x, scale_factor=2.0)).relu_()
        cells = self.score_quarter(x) + self.score_half(half)
        return F.pixel_shuffle(cells.float(), 4)[:, 0]

    def forward(self, grey: Tensor) -> Pyramid:
        levels = self.encode(grey)
        return Pyramid(self.features(levels), self.decode(levels))
