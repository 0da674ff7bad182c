"""The network's losses: S³-Match Eq. 1-3, a descriptor loss and a localisation loss."""

import torch
from torch import Tensor

from s3match.network.keypoints import RADIUS, window_offsets, windows

BETA = 0.5  # 1/px, in Eq. 1


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp_min(1)


def quality(error: Tensor, confidence: Tensor) -> Tensor:
    """Eq. 1: R from a match's error ε in px and its confidence Q."""
    return torch.exp(-BETA * error) * confidence


def normalise_quality(r: Tensor, mask: Tensor) -> Tensor:
    """Eq. 2, with the mean and deviation taken over `mask`."""
    mean = masked_mean(r, mask)
    deviation = masked_mean((r - mean) ** 2, mask).sqrt()
    return (0.5 + (r - mean) / (2 * deviation + 1e-6)).clamp(0, 1)


def detector_loss(score_a: Tensor, score_b: Tensor, r: Tensor, mask: Tensor, negatives: Tensor, mean: Tensor) -> Tensor:
    """Eq. 3, from the scores of each match in both views, the mean squared score of points that cannot match, and
    the mean score. The last two are means over both views, hence their factor of 2."""
    return 5 * masked_mean((score_a - r) ** 2 + (score_b - r) ** 2, mask) + 2 * negatives + 2 * mean


def descriptor_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """Negative log dual-softmax of the diagonal of `logits` (..., N, N), where `mask` (..., N) holds."""
    both = logits.logsumexp(-1) + logits.logsumexp(-2)
    return masked_mean(both / 2 - logits.diagonal(dim1=-2, dim2=-1), mask)


def localisation_loss(logits: Tensor, points: Tensor, mask: Tensor) -> Tensor:
    """The softmax of score logits (B, H, W) around each of `points` (B, N, 2) should peak, bilinearly, on it.

    Eq. 3 says which points are good, but not precisely where they are.
    """
    offsets, pixels = window_offsets(RADIUS, logits.device), points.round()
    target = (1 - (offsets - (points - pixels)[..., None, :]).abs()).clamp_min(0).prod(-1)
    return masked_mean(-(target * windows(logits, pixels.long(), offsets).log_softmax(-1)).sum(-1), mask)
