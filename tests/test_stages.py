"""Single stages against plain references, and their properties."""

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from s3match import geometry
from s3match.coordinates import rotation, to_stored, transform
from s3match.decoding import turn_upright
from s3match.graph.construction import Nodes, find_candidates, one_to_one
from s3match.graph.epipolar import epipolar_distance
from s3match.graph.modes import other_maps
from s3match.graph.neighbours import most_similar, nearest
from s3match.graph.seeds import Seeds, choose, confirm, spectral_scores
from s3match.network.descriptors import sample
from s3match.network.keypoints import SUPPRESSED, detect
from s3match.refinement import align_patches
from s3match.warping import warp

seeds = st.integers(0, 10**6)


def generator(seed):
    return torch.Generator().manual_seed(seed)


@given(st.integers(1, 8), st.integers(1, 9), st.integers(1, 9))
def test_upright_points_map_to_their_stored_pixels(orientation, width, height):
    stored = np.arange(width * height).reshape(height, width)
    upright = turn_upright(stored, orientation)
    x, y = to_stored(np.argwhere(upright >= 0)[:, ::-1], orientation, width, height).T
    assert np.array_equal(stored[y, x], upright.ravel())


@given(st.sampled_from([0, 30, 90, 200]), st.floats(0.3, 2), st.floats(0.3, 2), st.integers(90, 131))
def test_a_warp_moves_a_blob_where_its_map_says(degrees, x, y, width):
    centre = torch.tensor([[41.3, 37.6]])
    rows, columns = np.indices((83, width))
    blob = torch.tensor(np.exp(-((columns - 41.3) ** 2 + (rows - 37.6) ** 2) / 50), dtype=torch.float32)
    image, affine = warp(blob, rotation(degrees) @ np.diag([x, y]))
    expected = transform(affine, centre)
    back = transform(np.linalg.inv(affine), torch.cartesian_prod(*map(torch.arange, image.shape)).flip(1).float())
    own = image.flatten() * ((back - centre).norm(dim=1) < 25)  # without the mirrored copies
    assert np.allclose(ndimage.center_of_mass(own.view_as(image).numpy())[::-1], expected[0], atol=0.05)
    assert torch.allclose(transform(np.linalg.inv(affine), expected), centre, atol=1e-3)


@given(seeds, st.booleans())
def test_sampling_agrees_with_grid_sample(seed, gradients):
    level = torch.randn(2, 5, 6, 9, generator=generator(seed))
    points = torch.rand(2, 30, 2, generator=generator(seed)) * torch.tensor([72, 48]) - 0.5
    grid = (points + 0.5) / torch.tensor([36, 24]) - 1
    expected = F.grid_sample(level, grid[:, None], padding_mode="border", align_corners=False)[:, :, 0].mT
    assert torch.allclose(sample(level.requires_grad_(gradients), points, 8), expected, atol=1e-4)


@given(seeds)
def test_keypoints_are_the_local_maxima(seed):
    logits = torch.randn(1, 37, 50, generator=generator(seed))
    points, peaks = detect(logits, 1000)
    is_peak = (ndimage.maximum_filter(logits[0], 7) == logits[0].numpy())[3:-3, 3:-3]
    found = peaks[0] > SUPPRESSED
    assert peaks[0, found].tolist() == sorted(logits[0, 3:-3, 3:-3][is_peak].tolist(), reverse=True)
    assert torch.cdist(points[0, found], torch.tensor(np.argwhere(is_peak)[:, ::-1] + 3.0).float()).amin(1).max() < 1.2


@given(seeds, st.integers(1, 90), st.integers(1, 16))
def test_neighbour_search_finds_the_nearest_valid_point(seed, count, k):
    queries, points = (torch.rand(2, n, 4, generator=generator(seed + n)) * 1000 for n in (100, count))
    valid = torch.rand(2, count, generator=generator(seed)) < 0.7
    valid[:, 0] = True
    distances = torch.cdist(queries, points).masked_fill(~valid[:, None], torch.inf)
    assert torch.allclose(distances.gather(2, nearest(queries, points, valid, k)).amin(2), distances.amin(2), atol=0.1)


@given(seeds, st.sampled_from([(64, 64, 1), (64, 128, 0.5), (1216, 320, 0.25)]))
def test_descriptor_search_finds_the_largest_product_both_ways(seed, case):
    *counts, scale = case  # a longer index leaves a product fewer bits
    a, b = (torch.randn(2, count, 16, generator=generator(seed + side)) * scale for side, count in enumerate(counts))
    for (values, indices), products in zip(most_similar(a, b, 2), (a @ b.mT, b @ a.mT), strict=True):
        assert torch.allclose(products.gather(2, indices), values, atol=1e-3)
        assert torch.allclose(values[..., 0], products.amax(2), atol=1e-3)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.integers(0, 3)), min_size=1, max_size=20))
def test_chosen_matches_are_one_to_one_even_with_ties(rows):
    index_a, index_b, scores = torch.tensor(rows).T[:, None]
    kept = one_to_one(index_a, index_b, scores.float(), 6, 6)
    assert len(index_a[kept].unique()) == len(index_b[kept].unique()) == kept.sum()
    assert kept[0, scores.argmax()] == (scores.max() > 0)


@given(seeds, st.floats(40, 90))
def test_the_other_maps_are_those_of_the_largest_other_groups(seed, degrees):
    maps = torch.tensor(np.stack([np.eye(2), rotation(degrees), np.diag([0.4, 1]), rotation(-degrees)])).float()
    linear = maps.repeat_interleave(torch.tensor([100, 30, 10, 50]), 0)
    linear += 0.02 * torch.randn(linear.shape, generator=generator(seed))
    confidence = (torch.arange(190) < 140).float()  # the last group's slots are empty
    found, sizes = other_maps(Seeds(None, None, confidence[None], linear[None]), maps[:1], 3)
    assert sizes.tolist() == [[30, 10, 0]] and torch.allclose(found[0, :2], maps[1:3], atol=0.04)


def planted(points, descriptors):
    descriptors = F.normalize(descriptors, dim=-1)[None] * 22**0.5
    ones = torch.ones(1, len(points))
    return Nodes(points[None], ones > 0, ones, descriptors[:, :, None], descriptors, descriptors[..., :0])


@pytest.mark.parametrize("seed", range(4))
def test_the_graph_recovers_a_permutation_that_descriptors_cannot(seed):
    """Each descriptor occurs twice, and the pair is turned and zoomed; any order of the nodes gives one answer."""
    torch.manual_seed(seed)
    points, descriptors, order = torch.rand(512, 2) * 500, torch.randn(256, 64).repeat(2, 1), torch.randperm(512)
    linear = torch.tensor(1.4 * rotation(50 * seed), dtype=torch.float32)
    a = planted(points, descriptors + 0.2 * torch.randn(512, 64))
    b = planted((points @ linear.T)[order], descriptors[order] + 0.2 * torch.randn(512, 64))
    candidates = find_candidates(a, b)
    found = confirm(a.points, b.points, *choose(candidates.graph, spectral_scores(candidates), 0.3))
    kept = found.confidence > 0
    assert kept.sum() > 300 and (order[found.index_b[kept]] == found.index_a[kept]).float().mean() > 0.98
    assert torch.allclose(found.linear[kept].median(0).values, linear, atol=0.01)


def test_patches_align_under_an_affine_map_and_a_change_of_light(photos):
    a = cv2.GaussianBlur(photos["a"][..., 1].astype(np.float32), (0, 0), 0.8)
    affine = np.array([[0.9, 0.3, 5.2], [-0.2, 1.1, 60.4], [0, 0, 1]])
    b = 0.5 * cv2.warpAffine(a, affine[:2], (900, 650), flags=cv2.INTER_LANCZOS4) + 40
    points = torch.from_numpy(cv2.goodFeaturesToTrack(a[50:400, 50:600], 100, 0.01, 10)[:, 0] + 50)
    truth, linear = transform(affine, points), torch.tensor(affine[:2, :2]).float().expand(100, 2, 2)
    found = align_patches([torch.tensor(a)], points[None], [torch.tensor(b)], truth[None] + 0.9, linear[None])
    assert (found.points_b[0] - truth).norm(dim=1).median() < 0.05 and found.correlation.median() > 0.99


def test_a_patch_on_an_edge_is_looser_than_one_on_a_corner():
    image = torch.zeros(80, 80)
    image[20:, 20:] = 200
    points = torch.tensor([[[20.0, 20], [20, 55]]])
    corner, edge = align_patches([image], points, [image], points, torch.eye(2).expand(1, 2, 2, 2)).looseness[0]
    assert edge > 5 * corner


def two_cameras():
    rng, k = np.random.default_rng(0), np.array([[600, 0, 320], [0, 600, 240], [0, 0, 1.0]])
    turn, move = cv2.Rodrigues(np.array([0.05, -0.3, 0.1]))[0], np.array([0.8, 0, 0.6])
    world = rng.uniform([-2, -2, 4], [2, 2, 9], (200, 3))
    a, b = ((x @ k.T)[:, :2] / x[:, 2:] for x in (world, world @ turn.T + move))
    b[:10, 1] += 15
    return a, b, k, turn, move


def test_pose_and_fundamental_matrix_of_known_cameras():
    a, b, k, turn, move = two_cameras()
    pose, model = geometry.relative_pose(a, b, k, k, 1), geometry.fundamental(a, b, 1)
    assert np.allclose(pose.rotation, turn, atol=1e-3) and np.allclose(pose.translation, move, atol=1e-3)
    assert pose.inliers.tolist() == model.inliers.tolist() == [False] * 10 + [True] * 190
    assert cv2.sampsonDistance(np.append(a[50], 1), np.append(b[50], 1), model.matrix) < 1e-4


def test_epipolar_distance_singles_out_strays():
    a, b, *_ = two_cameras()
    distance = epipolar_distance(torch.tensor(np.hstack([a, b])).float()[None], torch.ones(1, 200), rounds=6)[0]
    assert distance[:10].min() > 4 and distance[10:].median() < 0.3
