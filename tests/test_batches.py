"""Pairs in a batch, as on a GPU, against each alone."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree

import s3match
from eval.batching import Tally
from s3match.batches import in_groups, nested, revise
from s3match.extraction import extract, prepare
from s3match.images import read_grey


def negated(items):
    assert items
    return [-item for item in items]


@given(st.lists(st.lists(st.integers(0, 9))))
def test_results_return_to_their_places(lists):
    flat = sum(lists, [])
    assert nested(negated, lists) == [[-item for item in items] for items in lists]
    assert in_groups(lambda group: [len(group)] * len(group), flat, flat) == list(map(flat.count, flat))
    assert revise(negated, flat, [item > 4 for item in flat]) == [-item if item > 4 else item for item in flat]


def test_a_batch_of_images_gives_the_features_of_each(matcher, photos):
    sparse = np.zeros_like(photos["a"])
    sparse[100:200, 100:200] = photos["a"][100:200, 100:200]
    images = [(photos["a"], None), (sparse, None), (photos["b"], np.indices((500, 741))[1] > 300), (0 * sparse, None)]
    prepared = [prepare(read_grey(*image), matcher.settings.max_size) for image in images]
    with torch.inference_mode():
        batch = extract(matcher._network, matcher.fingerprint, prepared, matcher.settings)
    assert len(batch[0]) > len(batch[1]) > len(batch[3]) == 0
    assert batch[1].view.descriptors.untyped_storage().nbytes() == batch[1].view.descriptors.nbytes
    for together, image in zip(batch[:3], images, strict=False):
        alone = matcher.extract(*image)
        distance, index = KDTree(alone.keypoints).query(together.keypoints)
        same = distance < 0.05
        assert abs(len(together) - len(alone)) <= 5 and same.mean() > 0.98
        assert (together.descriptors * alone.descriptors[index]).sum(1)[same].min() > 0.98


def test_a_batch_of_unlike_pairs_matches_as_each_does_alone(matcher, photos):
    a, b = photos["a"], photos["b"]
    large = [cv2.resize(image, None, fx=2.2, fy=2.2) for image in (a, b)]
    other_preset = s3match.Matcher("fast", "cpu").extract(b)
    pairs = [
        (a, b),
        (b[100:400, 150:550], a),
        (a, np.rot90(b)),
        (a, photos["coffee"]),
        large,
        (a, other_preset),
        (a, 0 * a),
    ]
    together, alone = (matcher.match_many(pairs, batch_size=size) for size in (len(pairs), 1))
    assert [len(matches) > 100 for matches in together] == [True, True, True, False, True, True, False]
    for first, second in zip(together, alone, strict=True):
        _, *rows = np.intersect1d(*(m.indices @ [10**5, 1] for m in (first, second)), return_indices=True)
        assert len(rows[0]) >= 0.9 * max(len(first), len(second))
        moved = np.linalg.norm(first.points_b[rows[0]] - second.points_b[rows[1]], axis=1)
        assert (moved > 0.5).sum() <= 0.1 * len(moved)


@pytest.mark.parametrize("solver", ["auto", "nearest"])
def test_a_pair_with_few_keypoints_shares_a_batch_with_a_rich_one(photos, solver):
    matcher = s3match.Matcher("accurate", "cpu", max_keypoints=1280, max_size=384, search=1)
    large = [cv2.resize(photos[name], None, fx=2, fy=2) for name in "ab"]
    sparse = np.zeros((300, 384, 3), np.uint8)
    sparse[100:200, 100:220] = photos["astronaut"][50:150, 160:280]
    rich, few = matcher.match_many([large, (sparse, np.rot90(sparse))], solver=solver, batch_size=2)
    assert len(rich) > 300 and 0 < len(few) < 300
    assert solver == "nearest" or np.abs(few.points_a[:, 1] - few.points_b[:, 0]).max() < 1


@pytest.mark.parametrize("turns", [0, 1], ids=["easy", "searched"])
def test_waits_for_the_device_do_not_grow_with_the_batch(photos, turns):
    matcher = s3match.Matcher(device="cpu", max_keypoints=640, max_size=384)
    pair = matcher.extract(photos["a"]), matcher.extract(np.rot90(photos["b"], turns))
    waits = []
    for size in 1, 8:
        with Tally() as tally:
            assert all(len(matches) > 100 for matches in matcher.match_many([pair] * size, batch_size=size))
        waits.append(tally.waits)
    assert 0 < waits[1] < waits[0] + 7  # rounding may send one pair down another branch


@pytest.mark.parametrize("size", [0, -1, 1.5])
def test_a_bad_batch_size_is_named(matcher, size):
    with pytest.raises(ValueError, match="batch_size"):
        matcher.match_many([], batch_size=size)
