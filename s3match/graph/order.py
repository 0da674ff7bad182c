"""The order of matches across the whole image. A cluster on the wrong copy of a window usually breaks it."""

import torch
from torch import Tensor

from s3match.graph.association import gather

WITNESSES = 192  # matches at most, that all are compared with
ROUNDS = 3
RIVALRY = 6.0  # how fast a witness loses its say as others cross it


def crossings(positions: Tensor, linear: Tensor, belief: Tensor) -> Tensor:
    """For each match (P, M, 4), the share (P, M) of the others that lie to one side of it in a, and to the other in b.

    `linear` (P, 2, 2) is the typical map from a to b. Matches count by their `belief` (P, M), and less if they are
    crossed themselves, so the weightier of two rival clusters ends with no crossings.
    """
    count = belief.shape[1]
    witnesses = torch.arange(0, count, 1 + count // WITNESSES, device=belief.device).expand(len(belief), -1)
    a, b = positions[..., :2] @ linear.mT, positions[..., 2:]
    own = (a * b).sum(-1, keepdim=True)
    ones = torch.ones_like(own)
    # (a_i - a_j) · (b_i - b_j) as one product; adding 1 px² keeps a match from crossing itself under rounding.
    products = torch.cat([a, b, own + 1, ones], -1) @ gather(torch.cat([-b, -a, ones, own], -1), witnesses).mT
    crossed = products.lt_(0)
    mutual, weights = gather(crossed, witnesses), gather(belief, witnesses)[..., None]
    say = weights
    for _ in range(ROUNDS):
        say = weights * (mutual @ say * (-RIVALRY / (say.sum(1, keepdim=True) + 1e-3))).exp()
    return (crossed @ say)[..., 0] / (say.sum(1) + 1e-3)
