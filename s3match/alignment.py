"""Retries in warped views: a search for the turn, zoom or tilt of a failed pair, and a second, aligned pass."""

from collections.abc import Sequence
from functools import cache
from itertools import product

import numpy as np
import torch

from s3match.batches import nested
from s3match.coordinates import rotation, turn_of
from s3match.extraction import redescribe
from s3match.features import Features, View
from s3match.graph.construction import find_candidates
from s3match.graph.seeds import promise
from s3match.network.model import Network
from s3match.pairing import Pass, attend

PROBE_SIZE = 336  # px, the longer side of a view in the search
PROBE_KEYPOINTS = 1024
THUMBNAIL, THUMBNAIL_KEYPOINTS = 0.55, 256  # the size is a share of PROBE_SIZE
MOST_TURN, MOST_ZOOM, MOST_STRETCH = 12.0, 1.3, 1.3  # degrees and ratios that count as aligned
STEEPEST = 30.0  # foreshortening, as a ratio
SLIVER = 0.1  # of a view's area
IDENTITY = np.eye(2)
FROM_ABOVE = np.diag([0.85, 1.7])  # undoes the foreshortening of a floor that is seen at 30°
FLOOR_ROUND = 1  # among `hypotheses`

Warps = tuple[np.ndarray, np.ndarray]  # (2, 2) each, of the two images' own views
Views = tuple[View, View]


def _tilt(factor: float, degrees: float) -> np.ndarray:
    """Foreshortening by `factor` along a direction."""
    return rotation(degrees) @ np.diag([factor**-0.75, factor**0.25]) @ rotation(-degrees)


def floor_turn(degrees: float) -> np.ndarray:
    """How a floor or a table changes in the image when an upright camera circles it by `degrees`."""
    return np.linalg.inv(FROM_ABOVE) @ rotation(degrees) @ FROM_ABOVE


@cache
def hypotheses(depth: int) -> list[list[Warps]]:
    """Warps to try, in rounds from the likeliest to the least likely."""

    def either_side(warps: list[np.ndarray]) -> list[Warps]:
        return [pair for warp in warps for pair in ((warp, IDENTITY), (IDENTITY, warp))]

    def grazing(directions: Sequence[float]) -> list[Warps]:
        """A surface that fills one view is a sliver of the other."""
        far = [_tilt(6, degrees) * zoom for degrees in directions for zoom in (0.5, 0.85)]
        return [pair for warp in far for pair in ((warp, IDENTITY * 2.1), (IDENTITY * 2.1, warp))]

    def zoomed(turns: list[np.ndarray]) -> list[Warps]:
        """The small view is the one turned, which costs little."""
        return [pair for turn in turns for pair in ((turn * 0.65, IDENTITY * 2.1), (IDENTITY * 2.1, turn * 0.65))]

    quarters, diagonals = (list(map(rotation, degrees)) for degrees in ((90, 270, 180), (45, 135, 225, 315)))
    rounds = [
        zoomed([IDENTITY]) + [(IDENTITY, turn) for turn in quarters],
        [(FROM_ABOVE, FROM_ABOVE @ floor_turn(degrees)) for degrees in (40, -40, 75, -75, 110, -110)],
        zoomed(quarters),
        either_side([_tilt(2.5, degrees) * 1.2 for degrees in (0, 90)]) + grazing([0]),
        [(IDENTITY, turn) for turn in diagonals] + zoomed(diagonals),
    ]
    if depth > 1:
        tilts = [_tilt(2.5, 45), _tilt(2.5, 135), *(_tilt(5, degrees) for degrees in range(0, 180, 30))]
        rounds.append([(1.6 * a, 1.6 * b) for a, b in either_side(tilts)])
        rounds.append(grazing(range(30, 180, 30)))
        rounds.append([(2 * _tilt(3, degrees), 2 * _tilt(3, degrees + 90)) for degrees in range(0, 180, 45)])
        tilted = either_side([_tilt(3, 0), _tilt(3, 90)])
        rounds.append([(1.3 * a, 1.3 * turn @ b) for (a, b), turn in product(tilted, quarters + diagonals)])
    return rounds


def probe(network: Network, features: Features, warp: np.ndarray, count: int = PROBE_KEYPOINTS) -> View:
    """A small view under `warp` (2, 2), at one scale."""
    scale = PROBE_SIZE / (features.grey.numel() * 4 / 3) ** 0.5
    return redescribe(network, features, warp * scale, (1.0,), count)


def promising(network: Network, choices: Sequence[Sequence[Views]], least: float) -> list[list[Views]]:
    """Of each list of pairs of views, those with at least this promise, the most promising first."""
    promises = nested(lambda pairs: promise(find_candidates(*attend(network, pairs, False))).tolist(), choices)
    return [
        [pairs[index] for index in np.argsort(np.negative(values), kind="stable") if values[index] >= least]
        for pairs, values in zip(choices, promises, strict=True)
    ]


def look_turned(network: Network, pairs: Sequence[tuple[Features, Features]]) -> list[bool]:
    """Whether thumbnails agree better after a quarter or half turn. A symmetric pattern can match well unturned."""

    def thumbnails(features: Features, *turns: int) -> list[View]:
        return [probe(network, features, rotation(turn) * THUMBNAIL, THUMBNAIL_KEYPOINTS) for turn in turns]

    choices = [list(product(thumbnails(a, 0), thumbnails(b, 0, 90, 180, 270))) for a, b in pairs]
    return [ranked[0] is not turns[0] for turns, ranked in zip(choices, promising(network, choices, 0), strict=True)]


def own_linear(features: Features, view: View) -> np.ndarray:
    return (view.to_view @ np.linalg.inv(features.view.to_view))[:2, :2]


def is_aligned(linear: np.ndarray) -> bool:
    larger, smaller = np.linalg.svd(linear, compute_uv=False)
    turn = turn_of(torch.from_numpy(linear)).item()
    return bool(
        abs(turn) < MOST_TURN and larger < MOST_STRETCH * smaller and 1 / MOST_ZOOM**2 < larger * smaller < MOST_ZOOM**2
    )


def aligning_warps(a: Features, b: Features, found: Pass) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The warp that lays the larger view on the smaller, and None for the image that stays as it is.

    Where that would leave a sliver, both views are enlarged.
    """
    a_to_b = np.linalg.inv(own_linear(b, found.view_b)) @ found.typical @ own_linear(a, found.view_a)
    area = np.linalg.det(a_to_b)
    if not 1 / 100 < area < 100 or np.linalg.cond(a_to_b) > STEEPEST:
        return None, None
    gain = float(np.clip((SLIVER * max(area, 1 / area)) ** 0.5, 1, 2))
    other = IDENTITY * gain if gain > 1 else None
    return (gain * a_to_b, other) if area < 1 else (other, gain * np.linalg.inv(a_to_b))
