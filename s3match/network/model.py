"""The whole network, and the sizes that define it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from s3match.network import integer
from s3match.network.attention import CrossAttention
from s3match.network.descriptors import DescriptorHead
from s3match.network.pyramid import ConvNorm, UNet

# The logit of a match is SHARPNESS * (cosine of descriptors) + CONTEXT_SHARPNESS * (cosine of context descriptors).
SHARPNESS = 22.0
CONTEXT_SHARPNESS = 5.0


@dataclass(frozen=True)
class Architecture:
    channels: tuple[int, ...] = (16, 32, 64, 128)  # at 1/2, 1/4, 1/8 and 1/16
    blocks: tuple[int, ...] = (1, 2, 2)  # residual blocks at 1/4, 1/8 and 1/16
    head: int = 256
    descriptor: int = 128
    attention: int = 64
    attention_layers: int = 2
    context: int = 32


class Network(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = sizes = architecture
        self.unet = UNet(sizes.channels, sizes.blocks)
        self.describe = DescriptorHead(sum(sizes.channels[1:]), sizes.head, sizes.descriptor)
        self.attend = CrossAttention(sizes.channels[-1], sizes.attention, sizes.attention_layers, sizes.context)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def like(self) -> Tensor:
        """A tensor of the device and type that attention and matching compute in."""
        return self.attend.embed.weight

    def freeze(self, device: torch.device, dtype: torch.dtype, int8: bool = False) -> Network:
        """Prepare for inference, in place and for good. `int8` applies where the device supports it."""
        self.eval()
        for module in list(self.modules()):
            if isinstance(module, ConvNorm):
                module.fold()
        self.requires_grad_(False).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if not (int8 and integer.is_supported(device)):
            return self.to(dtype)
        with torch.device(device), torch.autocast(device.type, enabled=False):
            self.unet, self.describe.project = integer.quantise(self.unet, self.describe)
        self.attend.to(dtype)
        return self
