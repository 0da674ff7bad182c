"""The Muon optimiser (Jordan et al., 2024).

timm's and torch's always orthogonalise in bfloat16, which takes over half of a step on a CPU that emulates it.
"""

import torch
from torch import Tensor, nn

from s3match.devices import fast_dtype

MOMENTUM, WEIGHT_DECAY = 0.95, 0.02
ADAM_SHARE = 0.2  # of the rate, for parameters that are not matrices
NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)]  # the quintic's coefficients
ITERATIONS = 5
THINNEST = 4  # rows or columns of a matrix


class Muon(torch.optim.AdamW):
    """Orthogonalised steps of `rate` for matrices and kernels, and AdamW for the rest and for groups added later."""

    def __init__(self, model: nn.Module, rate: float) -> None:
        matrices, others = ([p for p in model.parameters() if _is_matrix(p) == wanted] for wanted in (True, False))
        groups = [{"params": matrices, "lr": rate}, {"params": others, "lr": ADAM_SHARE * rate}]
        super().__init__(groups, betas=(0.9, 0.95), weight_decay=0.0)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        from timm.optim.muon import zeropower_via_newtonschulz

        rate = self.param_groups[0]["lr"]
        for weight in self.param_groups[0]["params"]:
            if weight.grad is None:
                continue
            state = self.state[weight] = self.state[weight] or {"step": 0.0, "momentum": torch.zeros_like(weight)}
            update = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM).flatten(1)
            update = zeropower_via_newtonschulz(update, ITERATIONS, NEWTON_SCHULZ, dtype=fast_dtype(weight.device))
            size = rate * max(1, update.shape[0] / update.shape[1]) ** 0.5
            weight.mul_(1 - rate * WEIGHT_DECAY).sub_(update.reshape(weight.shape), alpha=size)
            weight.grad = None  # so that AdamW skips it
        super().step()


def _is_matrix(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(weight.shape[:2]) >= THINNEST
