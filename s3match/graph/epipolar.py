"""The one epipolar geometry that most matches share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from s3match.graph.edges import squared_norm


def epipolar_distance(positions: Tensor, weights: Tensor, rounds: int = 3) -> Tensor:
    """The Sampson distance (P, C) in px of `positions` (P, C, 4) from a fit by reweighted least squares."""
    unit = 300.0  # px
    centre = (weights[:, None] @ positions) / (weights.sum(1)[:, None, None] + 1e-6)
    a, b = (F.pad(side, (0, 1), value=1.0) for side in ((positions - centre) / unit).chunk(2, -1))
    rows = (b[..., None] * a[..., None, :]).flatten(2)
    solution, robust = rows.new_ones(len(rows), 9, 1), weights
    ridge = 1e-6 * torch.eye(9, dtype=rows.dtype, device=rows.device)
    for _ in range(rounds):
        moments = (rows * (robust / (robust.sum(1, keepdim=True) + 1e-9))[..., None]).mT @ rows
        inverse = torch.linalg.inv_ex(moments + ridge).inverse
        inverse = 1e-3 * inverse  # its cube stays within range
        solution = F.normalize(inverse @ (inverse @ (inverse @ solution)), dim=1, eps=1e-20)  # the smallest eigenvector
        matrix = solution.view(-1, 3, 3)
        slope = squared_norm((a @ matrix.mT)[..., :2]) + squared_norm((b @ matrix)[..., :2])
        distance = (unit * (rows @ solution)[..., 0].abs() / (slope + 1e-9).sqrt()).nan_to_num(unit)
        robust = weights / (1 + (distance / 3).square())
    return distance
