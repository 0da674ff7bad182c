"""The probability that a finished match is right."""

import torch
from torch import Tensor

# A logistic fit to synthetic scenes, where "right" is within 3 px of a point. Real scenes have only an epipolar line to
# test against, which many wrong matches pass.
WEIGHTS, BIAS = (0.57, -0.85, 1.14, -1.08), 0.57
UNREFINED = (0.62, 2.1)  # the weight of the solver's logit when it stands alone, and the bias
FLOOR = 0.3  # under the logarithms of the support and of the distance
FARTHEST = 2.5  # px; a verified match that is further from its epipolar line is so by lens distortion


def refined_scores(probability: Tensor, looseness: Tensor, support: Tensor, distance: Tensor) -> Tensor:
    """From the solver's `probability`, refinement's `looseness`, and verification's `support` and `distance`."""
    distance = distance.clamp_max(FARTHEST)
    cues = probability.logit(1e-4), looseness.log(), (support + FLOOR).log(), (distance + FLOOR).log()
    return (torch.stack([weight * cue for weight, cue in zip(WEIGHTS, cues, strict=True)]).sum(0) + BIAS).sigmoid()


def unrefined_scores(probability: Tensor) -> Tensor:
    return (UNREFINED[0] * probability.logit(1e-4) + UNREFINED[1]).sigmoid()
