"""Training the photo SCGM on a frozen network's keypoints and descriptors, in synthetic scenes."""

from collections import deque
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s3match.alignment import probe
from s3match.coordinates import transform
from s3match.devices import fast_dtype
from s3match.extraction import extract, prepare
from s3match.graph.association import gather
from s3match.graph.construction import Candidates, Nodes, find_candidates
from s3match.graph.scgm import Scgm
from s3match.images import Grey
from s3match.network.model import Network
from s3match.pairing import attend, select
from s3match.settings import Settings
from s3match.training.budget import Budget, fit
from s3match.training.graph_augmentation import MIX_RATE, delete_nodes, mix_nodes
from s3match.training.graph_losses import CONTRASTIVE_WEIGHT, node_contrastive_loss, permutation_loss
from s3match.training.muon import Muon
from s3match.training.scenes import random_scene
from s3match.weights import save_weights

RATE = 0.008
SIZES = (
    Settings(max_keypoints=4096, max_size=608, scales=(1.0, 0.7, 0.5)),
    Settings(max_keypoints=2560, max_size=608),
    Settings(max_keypoints=2560, max_size=608),
    Settings(max_keypoints=1280, max_size=512, scales=(0.8, 0.5)),
)
PROBED = 0.25  # share of the examples that are seen as in the alignment search
RIGHT, WRONG = 3.0, 6.0  # px in the smaller view; candidates in between are left out of the loss
REUSE, REMEMBERED = 3, 500  # steps for each new example, which costs more than a step; examples kept
MIXED = 0.08  # share of the examples
CONTRASTED = 128  # matches
FEW = 100  # matches; the loss is per true match only in pairs with more than about this many
VALIDATION_EXAMPLES = 24


class Example(NamedTuple):
    a: Nodes
    b: Nodes
    candidates: Candidates
    labels: Tensor  # (1, C)
    known: Tensor  # (1, C)


@torch.no_grad()
def make_example(network: Network, photos: Sequence[np.ndarray], rng: np.random.Generator) -> Example:
    settings = SIZES[rng.integers(len(SIZES))]
    photo, *others = (photos[index] for index in rng.choice(len(photos), 3, replace=len(photos) < 3).tolist())
    scene = random_scene(rng, photo, others, settings.max_size)
    features = extract(network, "", [prepare(Grey(pixels, None), settings.max_size) for pixels in scene[:2]], settings)
    probed = rng.random() < PROBED
    view_a, view_b = (probe(network, one, np.eye(2)) if probed else one.view for one in features)
    original_a, original_b = (np.linalg.inv(view.to_view) for view in (view_a, view_b))
    a, b = (select(pool, settings.graph_keypoints)[0] for pool in attend(network, [(view_a, view_b)], True))
    rate = MIX_RATE * rng.random() if rng.random() < MIXED else 0.0
    original = torch.cat([a.descriptors, a.mean[:, :, None]], 2)
    mixed, partner = mix_nodes(original.flatten(2), a.valid, rate)
    if rate:
        mixed = F.normalize(mixed.view_as(original), dim=-1) * original.norm(dim=-1, keepdim=True)
        a = a._replace(descriptors=mixed[:, :, :-1], mean=mixed[:, :, -1])
    candidates = find_candidates(a, b)

    pixels = transform(original_b, b.points[0]).round().long().clamp(0, len(scene.b) - 1)
    truth = torch.from_numpy(scene.b_to_a).to(pixels.device)[pixels[:, 1], pixels[:, 0]][None]
    own, mixed_in = (
        ((gather(points, candidates.graph.index_a) - gather(truth, candidates.graph.index_b)).norm(dim=-1))
        / (max(1.0, scene.zoom) * original_a[0, 0])
        for points in transform(original_a, torch.stack([a.points, gather(a.points, partner)]))
    )
    labels = (1 - rate) * (own < RIGHT) + rate * (mixed_in < RIGHT)  # Eq. 5
    return Example(a, b, candidates, labels, ~((own >= RIGHT) & (own < WRONG)))


def _thinned(example: Example, rate: float) -> Example:
    """With nodes deleted from both graphs, which turns their partners into outliers."""
    a, b = (nodes._replace(valid=delete_nodes(nodes.valid, rate)) for nodes in example[:2])
    graph = example.candidates.graph
    graph = replace(graph, valid=graph.valid & gather(a.valid, graph.index_a) & gather(b.valid, graph.index_b))
    return example._replace(a=a, b=b, candidates=replace(example.candidates, graph=graph))


def scgm_losses(scgm: Scgm, projection: nn.Module, example: Example) -> dict[str, Tensor]:
    """The two terms of SCGM's Eq. 12. Every layer's prediction enters the matching loss."""
    a, b, candidates, labels, known = example
    graph, encoded = candidates.graph, scgm.encode(a, b)
    counted = known & graph.valid
    matches = (labels * counted).sum().clamp_min(1)
    *early, last = (
        permutation_loss(logits.sigmoid(), labels, counted) * matches / (matches + FEW)
        for logits in scgm.classify(a, b, *encoded, candidates)
    )
    label, best = (labels * counted + torch.rand_like(labels) / 4).topk(min(CONTRASTED, labels.shape[1]))
    ends = (
        gather(nodes, gather(index, best)) for nodes, index in zip(encoded, (graph.index_a, graph.index_b), strict=True)
    )
    contrastive = node_contrastive_loss(*map(projection, ends), label > 0.5)  # type: ignore[call-arg, misc]
    return {"matching": last, "early": 0.4 * torch.stack(early).sum(), "contrastive": CONTRASTIVE_WEIGHT * contrastive}


def _f1(scgm: Scgm, example: Example) -> float:
    counted = example.known & example.candidates.graph.valid
    found, true = (scgm(*example[:3]) > 0.5) & counted, (example.labels > 0.5) & counted
    return float((2 * (found & true).sum() + 1) / (found.sum() + true.sum() + 1))


def train_scgm(
    network: Network,
    scgm: Scgm,
    photos: Sequence[np.ndarray],
    held_out: Sequence[np.ndarray],
    out: Path,
    budget: Budget,
    device: torch.device,
) -> list[dict[str, float]]:
    """Write OUT/weights.safetensors, with both the network and its SCGM, at each checkpoint, and return the log."""
    frozen, size = deepcopy(network).freeze(device, fast_dtype(device), True), network.architecture.descriptor
    projection = nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, size // 2))  # Eq. 6
    trained = nn.ModuleDict({"scgm": scgm, "projection": projection}).to(device)
    fixed = np.random.default_rng(0)
    validation = [make_example(frozen, held_out, fixed) for _ in range(min(VALIDATION_EXAMPLES, len(held_out)))]
    examples: deque[Example] = deque(maxlen=REMEMBERED)

    def step(rng: np.random.Generator) -> dict[str, Tensor]:
        is_new = len(examples) < 10 * REUSE or rng.random() < 1 / REUSE
        if is_new:
            examples.append(make_example(frozen, photos, rng))
        example = examples[-1 if is_new else int(rng.integers(len(examples)))]
        return scgm_losses(scgm, projection, _thinned(example, 0.4 * rng.random() ** 2))

    def report() -> dict[str, float]:
        save_weights(out / "weights.safetensors", network, scgm)
        return {"validation F1": float(np.mean([_f1(scgm, example) for example in validation]))}

    return fit(trained, Muon(trained, RATE), step, report, out, "scgm", budget)
