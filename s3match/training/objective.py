"""One training step of the network: from pairs of views and their homographies to the losses."""

import torch
from torch import Tensor

from s3match.coordinates import transform
from s3match.devices import fast_dtype
from s3match.graph.association import gather
from s3match.network.attention import read_attended
from s3match.network.descriptors import sample
from s3match.network.keypoints import RADIUS, SUPPRESSED, detect
from s3match.network.model import CONTEXT_SHARPNESS, SHARPNESS, Network
from s3match.training import losses

KEYPOINT_AREA = 200  # px² of view for each keypoint
SAME_POINT = 5.0  # px; closer points are not negatives for each other
CORRECT = 3.0  # px
LOCALISATION_WEIGHT = 0.7
ATTENDED_WEIGHT = 0.3


def _other(x: Tensor) -> Tensor:
    """Each view's partner, in a batch that holds all the a views and then all the b views."""
    return x.roll(len(x) // 2, 0)


def _distances(x: Tensor, y: Tensor) -> Tensor:
    return torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist")


@torch.no_grad()
def _match_errors(logits: Tensor, points: Tensor, warped: Tensor) -> tuple[Tensor, Tensor]:
    """ε and Q of Eq. 1 (2P, N), for each keypoint's best partner under `logits` (P, N, N)."""
    probability = logits.softmax(1) * logits.softmax(2)
    confidence, partner = torch.cat([probability, probability.mT]).max(2)
    return (gather(_other(points), partner) - warped).norm(dim=-1), confidence


def _follow(points: Tensor, foreground: Tensor, a_to_b: Tensor) -> tuple[Tensor, Tensor]:
    """Where `points` (2P, N, 2) land in the other view, and whether they are visible there."""
    size = foreground.shape[-1]

    def is_front(masks: Tensor, where: Tensor) -> Tensor:
        return gather(masks.flatten(1), where[..., 1].round().long() * size + where[..., 0].round().long())

    back, front = transform(torch.cat([a_to_b, a_to_b.inverse()]), points[:, None]).unbind(1)
    in_front = is_front(foreground, points)
    warped = torch.where(in_front[..., None], front, back)
    inside = ((warped >= RADIUS) & (warped <= size - 1 - RADIUS)).all(-1)
    warped = warped.nan_to_num().clamp(0, size - 1)
    return warped, inside & (is_front(_other(foreground), warped) == in_front)


def network_losses(
    network: Network, views: Tensor, foreground: Tensor, a_to_b: Tensor, quality_loss: bool = True
) -> dict[str, Tensor]:
    """Losses, and the share of keypoints matched correctly.

    `views` and `foreground` are (2P, S, S), and `a_to_b` (P, 2, 3, 3) holds each layer's homography.
    """
    device, pairs, size = views.device, len(a_to_b), views.shape[-1]
    mixed = torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16)
    with mixed:
        levels, logits = network.unet(views[:, None])
    points, peaks = detect(logits.detach(), size * size // KEYPOINT_AREA // 32 * 32)
    count, found = points.shape[1], peaks > SUPPRESSED
    warped, visible = _follow(points, foreground, a_to_b)
    shared = found & visible

    # Half of each view's keypoints, from the common view, are described again where they land in the other.
    chosen = (shared + torch.rand(shared.shape, device=device)).topk(count // 2).indices
    landed = _other(gather(warped, chosen))
    everywhere = torch.cat([points, landed], 1)
    with mixed:
        descriptors = network.describe(levels, everywhere)
        # One more pair, of different photos, teaches attention that there may be no common view.
        coarse = levels[-1]
        attended_a, attended_b = network.attend(
            torch.cat([coarse[:pairs], coarse[:1]]), torch.cat([coarse[pairs:], coarse[-1:]])
        )
    offset, context = read_attended(torch.cat([attended_a[:-1], attended_b[:-1]]), everywhere)

    def corresponding(values: Tensor) -> tuple[Tensor, Tensor]:
        own, arrived = gather(values, chosen), values[:, count:]
        return torch.cat([own[:pairs], arrived[:pairs]], 1), torch.cat([arrived[pairs:], own[pairs:]], 1)

    (in_a, in_b), (fine_a, fine_b), (context_a, context_b) = map(corresponding, (everywhere, descriptors, context))
    usable = torch.cat(gather(shared, chosen).chunk(2), 1)
    near = (_distances(in_a, in_a) < SAME_POINT) | (_distances(in_b, in_b) < SAME_POINT)
    ignored = (near | ~(usable[:, None] & usable[..., None])) & ~torch.eye(count, dtype=torch.bool, device=device)
    penalty = ignored * -25.0
    # Negatives come from the whole batch; context descriptors compare only within their pair.
    with mixed:
        batch_logits = (SHARPNESS * fine_a.flatten(0, 1)) @ fine_b.flatten(0, 1).T
    batch_logits = batch_logits + torch.block_diag(*penalty)
    pair_logits = batch_logits.detach().view(pairs, count, pairs, count).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    result = {
        "descriptor": losses.descriptor_loss(batch_logits, usable.flatten()),
        "context": losses.descriptor_loss(pair_logits + CONTEXT_SHARPNESS * context_a @ context_b.mT, usable),
        "localisation": LOCALISATION_WEIGHT * losses.localisation_loss(logits, _other(warped), _other(shared)),
    }

    own_descriptors = descriptors[:, :count].detach()
    error, confidence = _match_errors(SHARPNESS * own_descriptors[:pairs] @ own_descriptors[pairs:].mT, points, warped)
    result["recall"] = losses.masked_mean(error < CORRECT, shared)
    if not quality_loss:
        return result
    r = losses.normalise_quality(losses.quality(error, confidence), shared)
    here, there = sample(logits[:, None], torch.cat([points, _other(warped)], 1), 1)[..., 0].chunk(2, 1)
    there, scores = _other(there), logits.sigmoid()
    background = scores[:, ::4, ::4]  # a grid, nearly all of it off the keypoints
    result["detector"] = losses.detector_loss(
        here.sigmoid(), there.sigmoid(), r, shared, background.square().mean(), scores.mean()
    )

    # The attended score has the same targets, and its negatives are the keypoints outside the common view.
    attended = (here.detach() + offset[:, :count]).sigmoid()
    unrelated = read_attended(torch.cat([attended_a[-1:], attended_b[-1:]]), points[[0, -1]])[0]
    unrelated = (here.detach()[[0, -1]] + unrelated).sigmoid()
    outside = torch.cat([found & ~shared, found[[0, -1]] & (pairs > 1)])
    negatives = losses.masked_mean(torch.cat([attended, unrelated]).square(), outside)
    landed_scores = (gather(there.detach(), chosen) + _other(offset[:, count:])).sigmoid()
    result["attended"] = ATTENDED_WEIGHT * losses.detector_loss(
        gather(attended, chosen), landed_scores, gather(r, chosen), gather(shared, chosen), 4 * negatives, 0 * negatives
    )
    return result
