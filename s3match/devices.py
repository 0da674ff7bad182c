"""The device, its arithmetic precision, and copies to it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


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


def upload(values: Tensor | np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`values` on `device`. A plain copy to a GPU would first wait for all its queued work."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    return tensor.to(dtype or tensor.dtype).to(device, non_blocking=device.type == "cuda")


@contextmanager
def inference(device: torch.device) -> Iterator[None]:
    """No gradients, and no autocast of the caller's, which would round coordinates to whole pixels."""
    with torch.inference_mode(), torch.autocast(device.type, enabled=False):
        yield
