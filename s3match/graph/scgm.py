"""SCGM for photos: a spline graph encoder and NGMv2 over the sparse association graph.

Each layer first joins every candidate to the candidates that it now believes in, and measures their geometry. Edges
lengthen from layer to layer, and all candidates are compared with one epipolar geometry, so clusters compete.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s3match.graph import edges as geometry
from s3match.graph.association import AssociationGraph, gather
from s3match.graph.construction import NEIGHBOURS, Candidates, Nodes
from s3match.graph.epipolar import epipolar_distance
from s3match.graph.neighbours import nearest
from s3match.graph.ngm import NgmLayer
from s3match.graph.spline import SplineEncoder

CHANNELS, HEADS, SINKHORN_ITERATIONS = 32, 4, 2
ANCHOR_SHARES = (None, 1 / 3, 1 / 8)  # of the candidates, that a layer takes neighbours from; None keeps the graph's
LIKELY, GOLDEN_RATIO = 0.5, 1.618034
NODE_NEIGHBOURS, NODE_REACH = 4, 40.0  # of the graph encoder; px
EASY, DECIDED = 0.25, 0.8  # right candidates for each node, and their mean probability
CUES, NODE_GEOMETRY, EDGE_GEOMETRY = 8, 9, 4


@torch.no_grad()
def measure(graph: AssociationGraph, positions: Tensor, belief: Tensor) -> tuple[Tensor, Tensor]:
    """Features of candidates (P, C, NODE_GEOMETRY), and of edges (P, C, K, EDGE_GEOMETRY), zero if unusable."""
    edges = geometry.find_edges(graph, positions)
    weights = gather(belief, graph.neighbours) * edges.usable
    similarity = geometry.dominant_similarity(edges, belief[..., None] * weights)
    local = geometry.fit_local_affine(edges, weights, similarity, rounds=2)
    loose = geometry.affinity(edges, geometry.disagreement(edges, similarity), geometry.LOOSE)
    direct = geometry.affinity(edges, geometry.disagreement(edges, local.linear), geometry.TIGHT)
    backing = weights * local.agreement
    support = backing.sum(2)
    reach = ((backing * edges.length).sum(2) + 0.1) / (support + 1e-3)
    epipolar = epipolar_distance(positions, belief.square())
    explained = (belief / (1 + epipolar.square())).sum(1, keepdim=True) / (belief.sum(1, keepdim=True) + 1)
    distortion = (local.linear - similarity).square().sum((2, 3)) / similarity.square().sum((2, 3))
    node = [
        support.log1p(),
        (weights * direct).sum(2).log1p(),
        (weights * loose).sum(2).log1p(),
        weights.sum(2).log1p(),
        (geometry.squared_norm(local.shift) + 0.5).log() / 2 - 1,
        reach.clamp_min(1).log() - 4,
        (distortion + 0.01).log() / 2 + 1,
        (epipolar + 0.5).log().clamp_max(4),
        4 * explained.expand_as(belief) - 2,
    ]
    edge = [loose, direct, local.agreement, edges.usable * 30 / (30 + edges.length)]
    return torch.stack(node, -1), torch.stack(edge, -1)


class Scgm(nn.Module):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.encoder = SplineEncoder(descriptor, 8)
        inputs = [CUES + NODE_GEOMETRY + (CHANNELS + 1 if depth else 0) for depth in range(len(ANCHOR_SHARES))]
        self.affinities = nn.ModuleList(nn.Linear(EDGE_GEOMETRY, HEADS, bias=False) for _ in inputs)
        self.layers = nn.ModuleList(NgmLayer(size, CHANNELS, HEADS, SINKHORN_ITERATIONS, 1.0) for size in inputs)
        self.classifiers = nn.ModuleList(
            nn.Sequential(nn.Linear(CHANNELS + 1, CHANNELS), nn.ReLU(), nn.Linear(CHANNELS, 1)) for _ in inputs
        )

    def encode(self, a: Nodes, b: Nodes) -> tuple[Tensor, Tensor]:
        """Each side's unit features (P, N, D) of its nodes among their nearest neighbours."""
        if a.valid.shape != b.valid.shape:
            return self._encode(a.points, a.valid, a.mean), self._encode(b.points, b.valid, b.mean)
        both = self._encode(*map(torch.cat, ((a.points, b.points), (a.valid, b.valid), (a.mean, b.mean))))
        return both[: len(a.valid)], both[len(a.valid) :]

    def _encode(self, points: Tensor, valid: Tensor, descriptors: Tensor) -> Tensor:
        neighbours = nearest(points, points, valid, NODE_NEIGHBOURS)
        offsets = (gather(points, neighbours) - points[:, :, None]) / NODE_REACH
        features = F.normalize(descriptors.float(), dim=-1)
        return F.normalize(self.encoder(features, offsets, neighbours, gather(valid, neighbours)), dim=-1)

    def classify(
        self, a: Nodes, b: Nodes, encoded_a: Tensor, encoded_b: Tensor, candidates: Candidates
    ) -> Iterator[Tensor]:
        """Each layer's logits (P, C) that a candidate is right, computed when asked for."""
        graph, positions = candidates.graph, candidates.positions
        cosine = (gather(encoded_a, graph.index_a) * gather(encoded_b, graph.index_b)).sum(-1)
        scores = [gather(a.scores, graph.index_a).sigmoid(), gather(b.scores, graph.index_b).sigmoid()]
        context = (gather(a.context, graph.index_a) * gather(b.context, graph.index_b)).sum(-1).float()
        scales_a, scales_b = gather(a.descriptors, graph.index_a), gather(b.descriptors, graph.index_b)
        best = (scales_a @ scales_b.mT).float().flatten(2).amax(2)  # over all pairs of scales
        centred = torch.stack([best - 14, candidates.logits - context - 14, context - 2], -1) / 3
        cues = torch.cat([centred, candidates.log_odds / 2 + 1, torch.stack([8 * cosine - 5, *scores], -1)], -1)
        cues = cues * graph.valid[..., None]
        x, belief = cues[..., :0], candidates.probability.sqrt()
        for share, affinity, layer, classifier in zip(
            ANCHOR_SHARES, self.affinities, self.layers, self.classifiers, strict=True
        ):
            if share:
                graph = _join_to_anchors(graph, positions, belief, share)
            node, edge = measure(graph, positions, belief)
            x = layer(torch.cat([x, cues, node], -1), graph, 2 * affinity(edge))
            logits = classifier(x)[..., 0]
            yield logits
            belief = logits.detach().clamp_min(-12).sigmoid() * graph.valid

    def forward(self, a: Nodes, b: Nodes, candidates: Candidates) -> Tensor:
        """The probability (P, C) that each candidate is right. A pair that a layer finds easy skips the later ones."""
        valid = candidates.graph.valid
        belief, settled = torch.zeros_like(candidates.logits), torch.zeros_like(valid[:, :1])
        for logits in self.classify(a, b, *self.encode(a, b), candidates):
            belief = torch.where(settled, belief, logits.sigmoid() * valid)
            total, squares = belief.sum(1, keepdim=True), belief.square().sum(1, keepdim=True)
            settled = settled | ((total > EASY * a.valid.shape[1]) & (squares > DECIDED * total))
            if settled.is_cpu and settled.all():  # a GPU would lose more by waiting for the answer
                break
        return belief


def _join_to_anchors(graph: AssociationGraph, positions: Tensor, belief: Tensor, share: float) -> AssociationGraph:
    # Likely candidates are drawn evenly, so that a small object is not crowded out by a surer background.
    lottery = (torch.arange(belief.shape[1], dtype=belief.dtype, device=belief.device) * GOLDEN_RATIO).frac()
    priority = belief.clamp_max(LIKELY) * (1 + lottery / 4)
    best, anchors = priority.topk(max(NEIGHBOURS, int(share * belief.shape[1])), sorted=False)
    # Where few candidates are credible, only those are anchors, however far away they are.
    credible = best > 0.1 * best.amax(1, keepdim=True)
    found = nearest(positions, gather(positions, anchors), credible, NEIGHBOURS)
    return replace(graph, neighbours=gather(anchors, found))
