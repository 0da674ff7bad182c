from dataclasses import replace

import numpy as np
import torch

from s3match.graph.association import AssociationGraph, gather
from s3match.graph.balancing import PARTIAL_SLACK, ROUNDS
from s3match.graph.spectral import balance_candidates, balanced_smac

NODES, CANDIDATES = 200, 500


def clusters(pairs=1):
    """Two far-apart clusters of true matches (i, i), the second with weaker links, among 80% wrong candidates."""
    generator = torch.Generator().manual_seed(0)
    points = 100 * torch.rand(pairs, NODES, 2, generator=generator)
    points[:, :50] /= 5
    points[:, 50:100] = 80 + points[:, 50:100] / 5
    index_a, index_b = torch.randint(NODES, (2, pairs, CANDIDATES), generator=generator)
    index_b = (index_a + 1 + index_b % (NODES - 1)) % NODES
    index_a[:, :100] = index_b[:, :100] = torch.arange(100)
    ends = torch.cat([gather(points, index_a), gather(points, index_b)], 2)
    neighbours = torch.cdist(ends, ends).topk(9, largest=False).indices[..., 1:]
    shift = ends[..., :2] - ends[..., 2:]
    pairwise = torch.exp(-(gather(shift, neighbours) - shift[:, :, None]).square().sum(3))
    pairwise[:, 50:100] *= 0.5
    graph = AssociationGraph(
        index_a, index_b, torch.ones(pairs, CANDIDATES, dtype=torch.bool), neighbours, NODES, NODES
    )
    return graph, 0.2 * torch.rand(pairs, CANDIDATES, generator=generator), pairwise


def test_every_true_cluster_outranks_the_wrong_candidates():
    scores = balanced_smac(*clusters())[0]
    assert scores.min() >= 0
    for cluster in scores[:50], scores[50:100]:
        assert cluster.quantile(0.1) > scores[100:].quantile(0.95)


def test_padding_scores_zero_and_has_no_influence():
    graph, unary, pairwise = clusters(2)
    graph.valid[0, ::3] = graph.valid[1] = False
    scores = balanced_smac(graph, unary, pairwise)
    assert (scores[~graph.valid] == 0).all()
    unary[~graph.valid] = pairwise[~graph.valid] = torch.nan
    torch.testing.assert_close(
        balanced_smac(replace(graph, index_a=graph.index_a * graph.valid), unary, pairwise), scores
    )


def test_pairs_of_a_batch_are_independent_and_stay_on_their_device():
    graph, unary, pairwise = clusters(2)
    last = AssociationGraph(graph.index_a[1:], graph.index_b[1:], graph.valid[1:], graph.neighbours[1:], NODES, NODES)
    with torch.device("meta"):
        torch.testing.assert_close(
            balanced_smac(graph, unary, pairwise)[1:], balanced_smac(last, unary[1:], pairwise[1:])
        )


def test_balancing_equals_that_of_an_explicit_edge_similarity_matrix():
    generator = torch.Generator().manual_seed(0)
    index_a, index_b = torch.randint(5, (2, 1, 20), generator=generator)
    neighbours = torch.randint(20, (1, 20, 4), generator=generator)
    pairwise = torch.rand(1, 20, 4, generator=generator)
    edge_a, edge_b = (
        [5 * min(node[c], node[d]) + max(node[c], node[d]) for c in range(20) for d in neighbours[0, c]]
        for node in (index_a[0].tolist(), index_b[0].tolist())
    )
    similarity, columns = np.zeros((25, 25)), np.full(25, 1 / PARTIAL_SLACK)
    np.add.at(similarity, (edge_a, edge_b), pairwise.numpy().ravel())
    for _ in range(ROUNDS):
        rows = 1 / (similarity @ columns + PARTIAL_SLACK)
        columns = 1 / (rows @ similarity + PARTIAL_SLACK)
    graph = AssociationGraph(index_a, index_b, torch.ones(1, 20, dtype=torch.bool), neighbours, 5, 5)
    expected = pairwise.numpy().ravel() * rows[edge_a] * columns[edge_b]
    np.testing.assert_allclose(balance_candidates(graph, pairwise).ravel(), expected, rtol=1e-5)
