"""The choice of device and of arithmetic precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def resolve_device(device: str | torch.device | None) -> torch.device:
    """CUDA when present, unless a device is named."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise ValueError(f"device {str(device)!r} is not available on this machine") from error
    return torch.device(device)


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware computes it natively; emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


@contextmanager
def inference(device: torch.device) -> Iterator[None]:
    """No gradients, and no autocast of the caller's, which would round coordinates to whole pixels."""
    with torch.inference_mode(), torch.autocast(device.type, enabled=False):
        yield
