"""Telling a turn on the spot from a move in front of a plane."""

from types import SimpleNamespace

import cv2
import numpy as np
import pycolmap
from hypothesis import given
from hypothesis import strategies as st

from s3match.sfm.parallax import Kind, from_one_spot

SIZES = (800, 600), (480, 640)
SCENE = SimpleNamespace(photos=[SimpleNamespace(size=size) for size in SIZES])


def plane_seen(seed, move):
    """The geometry of a slanted plane at distance 1, between cameras of any zoom that are `move` apart."""
    rng = np.random.default_rng(seed)
    K_a, K_b = (
        np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]])
        for focal, (width, height) in zip(rng.uniform(500, 1500, 2), SIZES, strict=True)
    )
    turn = cv2.Rodrigues(rng.uniform(-0.3, 0.3, 3))[0]
    homography = K_b @ (turn + np.outer([0, move, 0], [0.6, 0, 0.8])) @ np.linalg.inv(K_a)
    return {(0, 1): pycolmap.TwoViewGeometry(config=Kind.PLANAR_OR_PANORAMIC, H=rng.normal() * homography)}


@given(st.integers(0, 10**6))
def test_a_turn_is_from_one_spot_and_a_move_is_not(seed):
    assert from_one_spot(plane_seen(seed, 0), SCENE)
    assert not from_one_spot(plane_seen(seed, 0.2), SCENE)
