"""The U-Net and the descriptor head in 8-bit integers, which x86 processors multiply twice as fast as floats.

An activation is stored as a whole number of its layer's step, and each kernel as whole numbers of its own.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s3match.network.descriptors import DescriptorHead
from s3match.network.pyramid import Residual, UNet

WEIGHT_LEVELS = 63  # either side of zero; with more, AVX2's 16-bit sums of two products overflow
INPUT_STEP, INPUT_ZERO = 1 / 20, 128  # in deviations of the contrast-normalised image
PATTERN_SIZE = 256  # px


def is_supported(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()


class IntegerConv(nn.Module):
    """`conv` on uint8 inputs of `step_in`. With `step_out` it ends in a ReLU and gives uint8, otherwise float32."""

    def __init__(self, conv: nn.Conv2d, step_in: float, step_out: float | None = None, zero: int = 0) -> None:
        super().__init__()
        assert conv.bias is not None
        steps = conv.weight.abs().amax((1, 2, 3)).clamp_min(1e-12) / WEIGHT_LEVELS
        whole = (conv.weight / steps[:, None, None, None]).round().to(torch.int8).contiguous()
        layout = conv.stride, conv.padding, conv.dilation, conv.groups
        packed = torch.ops.onednn.qconv_prepack(whole, steps, step_in, zero, *layout)
        self.operands = step_in, zero, packed, steps, torch.zeros_like(steps, dtype=torch.long)
        self.options = conv.bias, *layout, step_out or 1.0, 0
        self.sum = None, step_out, 0, "sum", 1.0, "relu"
        self.ending = (torch.float32, "none") if step_out is None else (None, "relu")

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """A `shortcut`, in the output's step, is added before the ReLU and is overwritten."""
        convolve = torch.ops.onednn.qconv2d_pointwise
        if shortcut is None:
            return convolve.default(x, *self.operands, *self.options, *self.ending, [], "")
        return convolve.binary(x, *self.operands, shortcut, *self.options, *self.sum, [], "")


class IntegerResidual(nn.Module):
    def __init__(self, block: nn.Module, step: float, inner_step: float) -> None:
        super().__init__()
        first, second = _convolutions(block)
        self.first, self.second = IntegerConv(first, step, inner_step), IntegerConv(second, inner_step, step)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), x)


class IntegerUNet(UNet):
    def __init__(self, unet: UNet, steps: dict[nn.Module, float]) -> None:
        nn.Module.__init__(self)
        half, *streams = steps[unet.stem], *(steps[level] for level in unet.encoder)
        self.feature_steps = streams
        self.stem = IntegerConv(_convolutions(unet.stem)[0], INPUT_STEP, half, INPUT_ZERO)
        self.encoder = nn.ModuleList(
            nn.Sequential(
                IntegerConv(_convolutions(level)[0], below, stream),
                *(IntegerResidual(block, stream, steps[block]) for block in level.children() if block in steps),
            )
            for level, below, stream in zip(unet.encoder, [half, *streams], streams, strict=False)
        )
        self.lateral = nn.ModuleList(map(IntegerConv, _convolutions(unet.lateral), streams[1:], strict=True))
        self.skip = IntegerConv(_convolutions(unet.skip)[0], streams[0])
        self.score_half = IntegerConv(_convolutions(unet.score_half)[0], half)
        self.score_quarter = unet.score_quarter

    def first_level(self, x: Tensor) -> Tensor:
        return self.stem(_whole(x, INPUT_STEP, INPUT_ZERO))

    def features(self, levels: list[Tensor]) -> list[Tensor]:
        return [level.float().mul_(step) for level, step in zip(levels[1:], self.feature_steps, strict=True)]


class IntegerPerceptron(nn.Module):
    """The descriptor head's two layers, as 1 x 1 convolutions down a column of points."""

    def __init__(self, layers: nn.Module, step: float, hidden_step: float) -> None:
        super().__init__()
        first, second = (_pointwise(layer) for layer in layers.children() if isinstance(layer, nn.Linear))
        self.step = step
        self.layers = nn.Sequential(IntegerConv(first, step, hidden_step), IntegerConv(second, hidden_step))

    def forward(self, x: Tensor) -> Tensor:
        column = F.pad(_whole(x, self.step), (0, 0, 0, 1))  # never empty
        return self.layers(column[:, None].permute(0, 3, 1, 2))[:, :, 0, :-1].mT


def quantise(unet: UNet, head: DescriptorHead) -> tuple[UNet, nn.Module]:
    """Stand-ins for a folded float32 `unet` and for `head.project`."""
    steps = _calibrate(unet, head)
    step = max(steps[level] for level in unet.encoder)
    return IntegerUNet(unet, steps), IntegerPerceptron(head.project, step, steps[head])


def _whole(x: Tensor, step: float, zero: int = 0) -> Tensor:
    return x.mul_(1 / step).add_(zero + 0.5).clamp_(0, 255).to(torch.uint8)


def _pointwise(linear: nn.Linear) -> nn.Conv2d:
    conv = nn.Conv2d(linear.in_features, linear.out_features, 1, device="meta")
    conv.weight, conv.bias = nn.Parameter(linear.weight[..., None, None], requires_grad=False), linear.bias
    return conv


def _convolutions(module: nn.Module) -> list[nn.Conv2d]:
    return [part for part in module.modules() if isinstance(part, nn.Conv2d)]


def _test_pattern() -> Tensor:
    """Sharp blobs and stripes of all sizes, with flat ground between them, (1, 1, S, S) in 0-1."""
    rng, image = np.random.default_rng(0), torch.zeros(1, 1, PATTERN_SIZE, PATTERN_SIZE).float()
    for _ in range(24):
        shapes, region = (
            F.interpolate(torch.from_numpy(rng.standard_normal((1, 1, *cells))), PATTERN_SIZE, mode="bilinear")
            for cells in ((2 ** rng.uniform(1, 7, 2)).astype(int), (5, 5))
        )
        image[(region > 0.6) & (shapes > rng.uniform(0, 1.5))] = rng.random()
    return image


def _calibrate(unet: UNet, head: DescriptorHead) -> dict[nn.Module, float]:
    """The steps after the stem, along each level's chain of shortcuts, and inside each block and the head."""
    ceilings: dict[nn.Module, float] = {}

    def watch(source: nn.Module, owner: nn.Module) -> None:
        def record(_: nn.Module, inputs: object, output: Tensor) -> None:
            ceilings[owner] = max(output.max().item(), ceilings.get(owner, 1e-6))

        source.register_forward_hook(record)

    watch(unet.stem, unet.stem)
    for level in unet.encoder:
        for part in level.children():
            watch(part, level)
            if isinstance(part, Residual):
                watch(part.body[0], part)
    watch(head.project.get_submodule("0"), head)
    places = torch.arange(0, PATTERN_SIZE, 12).float()
    head(unet.features(unet.encode(_test_pattern())), torch.cartesian_prod(places, places)[None])
    return {owner: ceiling / 255 for owner, ceiling in ceilings.items()}
