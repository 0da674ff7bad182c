"""Evidence for each candidate that does not depend on the kind of object, so that the head transfers to new kinds."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from s3match.devices import fast_dtype
from s3match.landmarks.graphs import Landmarks, squared_distances, standardise

FIXED_CUES = 18
GEOMETRY_CUES = 14
HEAT_TEMPERATURE = 0.04  # in cosine similarity
FIT_RADII = (0.7, 3.0)  # of the local and the global affine fit, in spreads of the matched landmarks
FIT_RIDGE = 0.05  # pulls a fit with little support towards the identity


def stack_cues(cues: list[Tensor]) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*cues), -1)


@torch.no_grad()
def fixed_cues(a: Landmarks, b: Landmarks) -> Tensor:
    """(P, n_a, n_b, FIXED_CUES), from the frozen features; the first is their similarity."""
    wide_a, wide_b = (F.normalize(side.features.flatten(2), dim=-1) for side in (a, b))
    own_a, own_b = (F.normalize(side.features[:, :, 0], dim=-1) for side in (a, b))
    similarity = own_a @ own_b.mT
    backwards = [cue.mT for cue in _search(own_b, own_a, a.patches, similarity.mT)]
    surroundings = 10 * (wide_a @ wide_b.mT - similarity)
    forwards = _search(own_a, own_b, b.patches, similarity)
    apart = (squared_distances(a.layout, b.layout) + 0.02).log() / 2
    equal_counts = (a.valid.sum(1) == b.valid.sum(1)).float()[:, None, None]
    return stack_cues([4 * similarity - 2, surroundings, apart, equal_counts, *forwards, *backwards])


def _search(features_a: Tensor, features_b: Tensor, patches_b: Tensor, similarity: Tensor) -> list[Tensor]:
    """Looks for each landmark all over view b, which tells its true place from merely the best of those on offer."""
    dtype, n_a = fast_dtype(similarity.device), features_a.shape[1]
    response = (torch.cat([features_a, features_b], 1).to(dtype) @ patches_b.to(dtype).mT).float()
    peak = response.amax(-1, keepdim=True)
    heat = ((response - peak) / HEAT_TEMPERATURE).exp()
    area = heat.sum(-1, keepdim=True)
    heat = heat / area
    side = math.isqrt(heat.shape[-1])
    cells = torch.arange(side * side, device=heat.device)
    centre = heat @ torch.stack([cells % side, cells // side], -1).float()
    # Comparing with where landmark j finds itself cancels the pull of object boundaries on both.
    distance = squared_distances(centre[:, :n_a], centre[:, n_a:])
    root = heat.sqrt()
    overlap = root[:, :n_a] @ root[:, n_a:].mT
    extent = (response[:, n_a:] > 0.6).sum(-1)[:, None]
    return [
        (8 * (similarity - peak[:, :n_a])).clamp(min=-3) + 1,
        4 * peak[:, :n_a] - 2.5,
        area[:, :n_a].log() - 2,
        (distance + 0.1).log() / 2 - 1,
        4 * overlap - 1,
        (overlap + 1e-3).log() / 2 + 1,
        (extent + 1).log() - 3,
    ]


@torch.no_grad()
def geometry_cues(a: Landmarks, b: Landmarks, assignment: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(P, n_a, n_b, GEOMETRY_CUES) under a soft `assignment` (P, n_a, n_b), and the two layouts that it aligns."""
    sharp = assignment**2 + 1e-6 * (a.valid[:, :, None] & b.valid[:, None])
    layout_a, layout_b = standardise(a.layout, sharp.sum(2)), standardise(b.layout, sharp.sum(1))
    backwards = [cue.mT for cue in _predict(layout_b, layout_a, sharp.mT, b.valid)]
    return stack_cues([*_predict(layout_a, layout_b, sharp, a.valid), *backwards]), layout_a, layout_b


def _predict(layout_a: Tensor, layout_b: Tensor, weights: Tensor, valid_a: Tensor) -> list[Tensor]:
    """How far node j lies from where affine maps fitted to the matches of the other nodes put node i."""
    mass = weights.sum(2, keepdim=True)
    source = torch.cat([layout_a, torch.ones_like(mass)], -1)
    shifts = weights @ layout_b - mass * layout_a
    moments = (source[..., None] * torch.cat([mass * source, shifts], -1)[..., None, :]).flatten(2)
    others = 1 - torch.eye(mass.shape[1], device=mass.device)
    apart = squared_distances(layout_a, layout_a)
    cues = [2 * mass - 1, 4 * mass.sum(1, keepdim=True) / valid_a.sum(1).clamp(min=1)[:, None, None] - 2]
    for radius in FIT_RADII:
        sums = ((others / (1 + apart / radius**2) ** 2) @ moments).unflatten(-1, (3, 5))
        ridge = FIT_RIDGE * torch.eye(3, device=mass.device)
        change = torch.linalg.solve(sums[..., :3] + ridge, sums[..., 3:])
        miss = (squared_distances(layout_a + (source[..., None] * change).sum(2), layout_b) + 2e-3).log() / 2 + 1
        cues += [miss, torch.sigmoid(-3 * miss) * 3]
    typical = (weights * miss).sum((1, 2), keepdim=True) / mass.sum(1, keepdim=True).clamp(min=1e-6)
    return [*cues, typical]
