"""The two back ends of SCGM, which turn the cues for every candidate into an assignment."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from s3match.graph.association import AssociationGraph, gather
from s3match.graph.bbgm import blackbox_match
from s3match.graph.ngm import NgmLayer
from s3match.graph.sinkhorn import sinkhorn
from s3match.landmarks.cues import GEOMETRY_CUES, geometry_cues
from s3match.landmarks.graphs import (
    Landmarks,
    best_others,
    edge_mismatch,
    edge_similarity,
    nearest_edges,
    squared_distances,
)

CHANNELS = 32
LAYERS = 3
HEADS = 2
ANCHORS = 6  # edges from each candidate
TEMPERATURE = 0.25
INNER_ITERATIONS = 3
FINAL_ITERATIONS = 10
EDGE_WEIGHT = 0.5  # of one edge against a unary score, in BBGM


class EdgeAffinity(nn.Module):
    """Affinities (P, C, K, heads) in (0, 1), from the edges' features and their vectors."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.linear = nn.Linear(4, heads)
        with torch.no_grad():
            self.linear.weight.mul_(0.5).add_(torch.tensor([1.0, -4.0, -2.0, 0.0]))
            self.linear.bias.zero_()

    def forward(self, graph: AssociationGraph, similarity: Tensor, layout_a: Tensor, layout_b: Tensor) -> Tensor:
        edges = [edge_similarity(graph, similarity)[..., None], edge_mismatch(graph, layout_a, layout_b)]
        return self.linear(torch.cat(edges, -1)).sigmoid()


class NgmBackend(nn.Module):
    """NGMv2, with the edges and the geometric cues made again from each layer's Sinkhorn channel."""

    def __init__(self, cues: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(cues, CHANNELS), nn.ReLU())
        self.first = nn.Linear(CHANNELS, 1)
        self.geometry = nn.ModuleList(nn.Linear(GEOMETRY_CUES + 1, CHANNELS) for _ in range(LAYERS))
        self.context = nn.ModuleList(nn.Linear(CHANNELS, CHANNELS) for _ in range(LAYERS))
        self.affinities = nn.ModuleList(EdgeAffinity(HEADS) for _ in range(LAYERS))
        self.layers = nn.ModuleList(
            NgmLayer(
                CHANNELS, CHANNELS, HEADS, INNER_ITERATIONS if depth < LAYERS - 1 else FINAL_ITERATIONS, TEMPERATURE
            )
            for depth in range(LAYERS)
        )

    def forward(
        self,
        a: Landmarks,
        b: Landmarks,
        graph: AssociationGraph,
        cues: Tensor,
        similarity: Tensor,
        labels: Tensor | None,
    ) -> list[Tensor]:
        """Each layer's soft assignment (P, C)."""
        x = self.embed(cues)
        plan = sinkhorn(graph, (self.first(x)[..., 0] + cues[..., 0]) / TEMPERATURE, INNER_ITERATIONS)
        plans = [plan]
        stages = zip(self.geometry, self.context, self.affinities, self.layers, strict=True)
        for geometry, context, affinity, layer in stages:
            known = plan.detach()
            square = known.unflatten(1, (graph.n_a, graph.n_b))
            fit, layout_a, layout_b = geometry_cues(a, b, square)
            graph = replace(graph, neighbours=_anchors(square, layout_a, a.valid))
            edges = affinity(graph, similarity, layout_a, layout_b) * gather(known, graph.neighbours)[..., None]
            # What the likely matches have in common says how alike the objects are, and how common outliers are.
            summary = known[:, None] @ x / (known.sum(1)[:, None, None] + 1)
            x = x + geometry(torch.cat([fit.flatten(1, 2), plan[..., None]], -1)) + context(summary)
            output = layer(x, graph, edges)
            x, plan = x + output[..., :-1], output[..., -1]
            plans.append(plan)
        return plans


def _anchors(assignment: Tensor, layout_a: Tensor, valid_a: Tensor) -> Tensor:
    """The neighbours (P, C, K) of each candidate: the best matches of other nodes, both likely and near in graph a."""
    confidence, partner = assignment.max(2)
    n_b = assignment.shape[2]
    nodes, _ = best_others(confidence[:, None] / (1 + squared_distances(layout_a, layout_a)), valid_a, ANCHORS)
    return (nodes * n_b + gather(partner, nodes)).repeat_interleave(n_b, 1)


class BbgmBackend(nn.Module):
    """BBGM: learned scores for nodes and for pairs of edges, and a quadratic solver."""

    def __init__(self, cues: int) -> None:
        super().__init__()
        self.unary = nn.Sequential(nn.Linear(cues, CHANNELS), nn.ReLU(), nn.Linear(CHANNELS, 1))
        self.affinity = EdgeAffinity(1)

    def forward(
        self,
        a: Landmarks,
        b: Landmarks,
        graph: AssociationGraph,
        cues: Tensor,
        similarity: Tensor,
        labels: Tensor | None,
    ) -> list[Tensor]:
        """The one hard assignment (P, C)."""
        (_, near_a, valid_a), (_, near_b, valid_b) = nearest_edges(a), nearest_edges(b)
        neighbours = near_a[:, :, None, :, None] * graph.n_b + near_b[:, None, :, None]
        exists = valid_a[:, :, None, :, None] & valid_b[:, None, :, None]
        graph = replace(graph, neighbours=neighbours.flatten(3).flatten(1, 2))
        pairwise = self.affinity(graph, similarity, a.layout, b.layout)[..., 0] * exists.view_as(graph.neighbours)
        return [blackbox_match(graph, self.unary(cues)[..., 0] + cues[..., 0], EDGE_WEIGHT * pairwise, labels)]
