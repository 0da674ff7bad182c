"""Data-parallel training under torchrun. In a single process, none of this does anything."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from s3match.devices import resolve_device


@contextmanager
def joined(device_name: str | None) -> Iterator[torch.device]:
    """Join the other workers if torchrun started us, and give this worker's device."""
    device = resolve_device(device_name)
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def agreed(seconds: float) -> float:
    """The first worker's clock, so that all take the same learning rate and stop on the same step."""
    value = torch.tensor(seconds, dtype=torch.float64)
    if dist.is_initialized():
        dist.broadcast(value, 0)
    return value.item()


def share(model: nn.Module) -> None:
    """Give every worker the first one's state; normalisation statistics drift apart."""
    if dist.is_initialized():
        for tensor in model.buffers():
            dist.broadcast(tensor, 0)


def average_gradients(model: nn.Module) -> None:
    if not dist.is_initialized():
        return
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
    flat = torch.cat([gradient.flatten() for gradient in gradients]) / dist.get_world_size()
    dist.all_reduce(flat)
    for parameter, gradient, part in zip(trained, gradients, flat.split([p.numel() for p in trained]), strict=True):
        parameter.grad = gradient.copy_(part.view(parameter.shape))
