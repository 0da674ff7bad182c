"""`match_keypoints` with the shipped head and the real backbone, on drawings whose landmarks are known."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from s3match import match_keypoints
from s3match.landmarks.backbone import box_to_view, object_box, render, sample, to_coordinates
from s3match.landmarks.head import FORMAT_VERSION, KIND, SHIPPED, load_head
from s3match.landmarks.matching import View, match_views
from s3match.storage import load_tensors, save_tensors

BLANK, POINT = np.zeros((60, 80, 3), np.uint8), [[5, 5]]


def house(seed):
    """A kind of object that the head was not trained on, in its own colours, proportions and place."""
    rng = np.random.default_rng(seed)
    width, height, roof = rng.uniform([130, 80, 50], [190, 120, 80])
    origin = rng.uniform([60, 230], [140, 270])
    image = np.full((300, 400, 3), rng.integers(200, 256, 3), np.uint8)
    wall = [(0, 0), (1, 0), (1, 1), (0, 1)]
    gable = [(-0.1, 1), (1.1, 1), (0.5, 1 + roof / height)]
    door = [(0.15, 0), (0.35, 0), (0.35, 0.65), (0.15, 0.65)]
    window = [(0.6, 0.35), (0.85, 0.35), (0.85, 0.75), (0.6, 0.75)]
    for part in wall, gable, door, window:
        corners = [(origin + np.array(part) * (width, -height)).round().astype(np.int32)]
        cv2.fillPoly(image, corners, rng.integers(40, 200, 3).tolist())
        cv2.polylines(image, corners, True, (0, 0, 0), 2)
    return image, origin + np.array([*wall[:2], *gable, (0.25, 0.65), (0.25, 0), (0.72, 0.55)]) * (width, -height)


@pytest.mark.parametrize("seed", [0, 2])
def test_recovers_a_shuffle_between_two_objects(seed):
    (image_a, points_a), (image_b, points_b) = house(seed), house(seed + 1)
    order = np.random.default_rng(seed).permutation(8)
    matches = match_keypoints(image_a, points_a, image_b, points_b[order])
    np.testing.assert_array_equal(matches, np.stack([np.arange(8), order.argsort()], 1))


def test_outliers_and_missing_landmarks_stay_unmatched_unless_there_are_said_to_be_none():
    (image_a, points_a), (image_b, points_b) = house(0), house(1)
    points_a, points_b = np.vstack([points_a, [[385, 20], [15, 150]]]), np.vstack([points_b[:7], [[385, 285]]])
    assert match_keypoints(image_a, points_a, image_b, points_b).tolist() == [[i, i] for i in range(7)]
    forced = match_keypoints(image_a, points_a, image_b, points_b, outliers=False)
    assert sorted(forced[:, 1]) == list(range(8)) and len(set(forced[:, 0])) == 8


def test_takes_any_image_and_point_type_and_leaves_the_random_state_alone(tmp_path):
    image, points = house(0)
    Image.fromarray(image).resize((2000, 1500)).save(tmp_path / "large.jpg")
    state = torch.get_rng_state()
    matches = match_keypoints(tmp_path / "large.jpg", (5 * points).tolist(), image[..., 0], torch.tensor(points).half())
    assert matches.tolist() == [[i, i] for i in range(8)] and torch.get_rng_state().equal(state)


def test_no_points_one_point_and_repeated_points():
    empty = match_keypoints(BLANK, [], BLANK, POINT)
    assert empty.shape == (0, 2) and empty.dtype == np.intp
    assert match_keypoints(BLANK[:1, :1], [[0, 0]], BLANK, POINT * 3, outliers=False).shape == (1, 2)


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (np.zeros((2, 5)), r"points_b has shape \(2, 5\)"),
        (None, "points_b must be"),
        ([[1, 2], [3]], "points_b must be"),
        ([["1", "2"]], "points_b must be"),
        ([[1, np.nan]], "points_b contains NaN"),
        ([[1, 1], [50, 75]], r"points_b\[1\].*outside img_b of 80 x 60"),
        (np.ones((257, 2)), "limit is 256"),
    ],
)
def test_bad_points_are_named(points, message):
    with pytest.raises(ValueError, match=message):
        match_keypoints(BLANK, POINT, BLANK, points)


def test_bad_weights_are_named(tmp_path):
    arrays, settings = load_tensors(SHIPPED, KIND, FORMAT_VERSION)
    save_tensors(tmp_path / "short", KIND, FORMAT_VERSION, dict(list(arrays.items())[1:]), settings)
    settings["backbone"]["name"] = "no_such_model"
    save_tensors(tmp_path / "unknown", KIND, FORMAT_VERSION, arrays, settings)
    for name, message in ("short", "short does not fit"), ("unknown", "no_such_model"), ("absent", "absent"):
        with pytest.raises((ValueError, OSError), match=message):
            match_keypoints(BLANK, POINT, BLANK, POINT, weights=tmp_path / name)


@pytest.mark.parametrize("side", [90, 1500])
def test_a_view_puts_a_point_where_its_coordinates_say(side):
    points = np.array([[0.4, 0.55], [0.7, 0.3]]) * side
    y, x = np.mgrid[:side, :side]
    ramps = np.stack([x, y], -1).astype(np.float32)
    to_view = box_to_view(object_box(points, ramps.shape))
    patches = torch.from_numpy(render(ramps, to_view, 22)).view(1, -1, 2)
    found = sample(patches, torch.tensor(to_coordinates(to_view, points)).float()[None])
    np.testing.assert_allclose(found[0, :, 0], points, atol=side / 1000)


@pytest.mark.parametrize("seed", range(3))
def test_matches_depend_on_neither_order_nor_padding_nor_the_default_device(seed):
    rng, head = np.random.default_rng(seed), load_head()
    patches = torch.nn.functional.normalize(torch.tensor(rng.normal(size=(64, 384))), dim=-1).bfloat16()
    points = rng.uniform(-1, 1, (14, 2))
    a, b, order = (
        View(patches, points[:9]),
        View(patches, points[2:] + rng.normal(0, 0.02, (12, 2))),
        rng.permutation(9),
    )
    (plain,) = match_views(head, [a], [b])
    with torch.device("meta"):
        swapped, _ = match_views(head, [b, b], [View(patches, a.points[order]), View(patches, points)])
    assert len(plain) >= 5 and {(order[j], i) for i, j in swapped} == set(map(tuple, plain))
