"""Clusters, their order, and the check that tells a wrong copy from a moving object."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from s3match.coordinates import rotation
from s3match.graph.clusters import find_clusters
from s3match.graph.construction import Nodes
from s3match.graph.copies import without_wrong_copies
from s3match.graph.order import crossings
from s3match.graph.seeds import Seeds
from s3match.verification import verify

WALL, PATCH = 600, 90  # matches


def scene(seed, shift):
    """Matches (M, 4) of a rough wall that moves left, and last of a patch beside it that moves by `shift`."""
    rng = np.random.default_rng(seed)
    wall, patch = rng.uniform(0, 400, (WALL, 2)) + [200, 0], rng.uniform(0, 100, (PATCH, 2)) + [620, 150]
    disparity = 60 + 8 * np.sin(wall[:, :1] / 60) * np.cos(wall[:, 1:] / 70)
    moved = np.vstack([wall - disparity * [1, 0], patch + shift]) + rng.normal(0, 0.1, (WALL + PATCH, 2))
    return torch.tensor(np.hstack([np.vstack([wall, patch]), moved]), dtype=torch.float32)


def kept(positions, patch_has_copy, copies=slice(PATCH)):
    count = len(positions)
    looks = F.normalize(torch.randn(count, 64, generator=torch.Generator().manual_seed(0)), dim=1) * 22**0.5
    if patch_has_copy:
        looks[WALL:] = looks[copies]
    a, b = (Nodes(points[None], None, None, None, looks[None], None) for points in positions.chunk(2, 1))
    index = torch.arange(count)[None]
    matches = Seeds(index, index, torch.full((1, count), 0.95), torch.eye(2).repeat(1, count, 1, 1))
    return verify(a, b, matches, positions[None], index >= 0).kept[0].float()


@given(st.integers(0, 10**6))
def test_clusters_are_the_surfaces(seed):
    positions = scene(seed, [-60, 40])[None]
    valid = torch.ones(1, WALL + PATCH, dtype=torch.bool)
    wall, patch = find_clusters(positions, torch.eye(2).expand(1, WALL + PATCH, 2, 2), valid).labels[0].split(WALL)
    assert (wall == wall.mode().values).float().mean() > 0.98 and (patch == WALL).all() and (wall < WALL).all()


@given(st.integers(0, 10**6), st.floats(0, 360))
def test_only_the_smaller_of_two_swapped_clusters_is_crossed(seed, degrees):
    linear = torch.tensor(1.3 * rotation(degrees), dtype=torch.float32)
    a, b = scene(seed, [-600, 0]).chunk(2, 1)
    share = crossings(torch.cat([a, b @ linear.T], 1)[None], linear[None], torch.ones(1, len(a)))[0]
    assert share[:WALL].max() < 0.02 and share[WALL:].mean() > 0.5


@pytest.mark.parametrize("shift", [[-600, 0], [-60, 40]], ids=["out of order", "off the epipolar lines"])
def test_a_wrong_copy_goes_and_a_moving_object_stays(shift):
    wall, patch = kept(scene(0, shift), patch_has_copy=True).split(WALL)
    assert wall.mean() > 0.98 and not patch.any()
    assert kept(scene(0, shift), patch_has_copy=False).mean() > 0.98


@pytest.mark.parametrize("shift", [[-600, 0], [-60, 40]])
def test_repeated_structure_stays_beside_a_larger_moving_object(shift):
    twins = WALL + torch.arange(PATCH) // 2
    assert kept(scene(0, shift), patch_has_copy=True, copies=twins).mean() > 0.98


def test_repeated_structure_at_another_depth_stays():
    assert kept(scene(0, [-20, 0]), patch_has_copy=True).mean() > 0.98


@pytest.mark.parametrize("has_copy", [True, False])
def test_seeds_along_their_epipolar_lines_go_only_if_the_wall_predicts_a_look_alike(has_copy):
    """The wall's map puts a second set of keypoints where the patch's partners would be if it lay on the wall."""
    generator, count = torch.Generator().manual_seed(0), WALL + PATCH
    points_a = torch.rand(count, 2, generator=generator) * 400
    points_a[WALL:] = points_a[WALL:] / 5 + torch.tensor([400, 150])
    points_b = torch.cat([points_a, points_a[WALL:]])
    points_b[WALL:count, 0] += 120
    looks = F.normalize(torch.randn(count + PATCH, 64, generator=generator), dim=1) * 22**0.5
    if has_copy:
        looks[count:] = looks[WALL:count]
    a, b = (Nodes(x[None], x[None, :, 0] >= 0, None, None, looks[None, : len(x)], None) for x in (points_a, points_b))
    index = torch.arange(count)[None]
    seeds = Seeds(index, index, torch.full((1, count), 0.9), torch.eye(2).repeat(1, count, 1, 1))
    wall, patch = (without_wrong_copies(a, b, seeds, 640).confidence[0] > 0).split(WALL)
    assert wall.all() and (patch != has_copy).all()


def test_lens_distortion_costs_no_matches():
    positions = scene(0, [-20, 0])
    for points in positions.chunk(2, 1):
        offsets = points - torch.tensor([400.0, 200.0])
        points -= offsets * offsets.square().sum(1, keepdim=True) / 400**2 * 0.12
    assert kept(positions, patch_has_copy=True).mean() > 0.98
