"""Readers of the published layouts, and the sets of pairs derived from them."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np

from eval.truth import Homography, Pose, Truth, Unrelated
from eval.views import View, resizing, scaled, stored_size

TURNS_DEGREES = (45, 90, 135, 180, 270)
SHRINKS = (2, 3, 4)
UNRELATED_PAIRS = 1000


@dataclass(frozen=True)
class Pair:
    name: str
    kind: str  # the scene, or the kind of change: results are also reported by it
    a: View
    b: View
    truth: Truth


def read_hpatches(
    folder: Path, short_side: int | None = None, skip: Collection[str] = (), over_overlap: bool = False
) -> list[Pair]:
    """A folder per sequence, with images `1.*`, `2.*`, ... and homographies `H_1_2`, ..."""
    pairs = []
    for file in sorted(folder.glob("*/H_1_*")):
        sequence, number = file.parent, file.name.removeprefix("H_1_")
        if sequence.name in skip or not number.isdigit():
            continue
        (a, to_a), (b, to_b) = (_sized(_numbered(sequence, n), short_side=short_side) for n in ("1", number))
        matrix = _numbers(file.read_text().split(), 9, str(file)).reshape(3, 3)
        truth = Homography(to_b @ matrix @ np.linalg.inv(to_a), a.size, b.size, over_overlap)
        pairs.append(Pair(f"{sequence.name}/1-{number}", sequence.name, a, b, truth))
    if not pairs:
        raise FileNotFoundError(f"{folder} has no sequences in the HPatches layout (<sequence>/H_1_2)")
    return pairs


def read_pose_pairs(folder: Path) -> list[Pair]:
    """`pairs.txt`: two paths, two quarter-turn counts, K_a (9), K_b (9) and the a-to-b pose (16) on each line."""
    file, pairs = folder / "pairs.txt", []
    for number, line in enumerate(file.read_text().splitlines(), 1):
        if fields := line.split():
            values = _numbers(fields[2:], 36, f"{file}, line {number},")
            K_a, K_b = values[2:20].reshape(2, 3, 3)
            pair = pose_pair(folder, fields[0], fields[1], K_a, K_b, values[20:].reshape(4, 4))
            a, b = replace(pair.a, degrees=90 * values[0]), replace(pair.b, degrees=90 * values[1])
            pairs.append(replace(pair, a=a, b=b))
    if not pairs:
        raise ValueError(f"{file} lists no pairs")
    return pairs


def pose_pair(
    folder: Path,
    name_a: str,
    name_b: str,
    K_a: np.ndarray,
    K_b: np.ndarray,
    a_to_b: np.ndarray,
    long_side: int | None = None,
) -> Pair:
    """Two images under `folder` with their stored-size intrinsics. The pair's kind is the first one's folder."""
    (a, to_a), (b, to_b) = (_sized(folder / name, long_side=long_side) for name in (name_a, name_b))
    name = f"{Path(name_a).with_suffix('')}-{Path(name_b).stem}"
    return Pair(name, str(Path(name_a).parent), a, b, Pose(to_a @ K_a, to_b @ K_b, a_to_b, b.size))


def turned(folder: Path) -> list[Pair]:
    """Each HPatches sequence's first pair, with its second image turned."""
    return [
        replace(pair, name=f"{pair.name}-turn{degrees}", kind=f"{degrees}°", b=replace(pair.b, degrees=degrees))
        for pair in _first_pairs(folder)
        for degrees in TURNS_DEGREES
    ]


def shrunk(folder: Path) -> list[Pair]:
    """Each HPatches sequence's first pair, with its second image shrunk."""
    return [
        replace(pair, name=f"{pair.name}-shrink{shrink}", kind=f"1/{shrink}", b=replace(pair.b, shrink=shrink))
        for pair in _first_pairs(folder)
        for shrink in SHRINKS
    ]


def unrelated(places: dict[str, list[View]], count: int = UNRELATED_PAIRS) -> list[Pair]:
    """A seeded sample of distinct pairs of images from different places."""
    views = [(place, view) for place, members in places.items() for view in members]
    choices = [(first, second) for first, second in combinations(views, 2) if first[0] != second[0]]
    rng, pairs = np.random.default_rng(0), []
    for index in np.sort(rng.permutation(len(choices))[:count]):
        (_, a), (_, b) = choices[index][:: rng.choice([1, -1])]
        name = "-".join(f"{view.path.parent.name}/{view.path.stem}" for view in (a, b))
        pairs.append(Pair(name, "unrelated", a, b, Unrelated()))
    return pairs


def _first_pairs(folder: Path) -> list[Pair]:
    return [pair for pair in read_hpatches(folder, over_overlap=True) if pair.b.path.stem == "2"]


def _numbered(sequence: Path, number: str) -> Path:
    for suffix in ("ppm", "png", "jpg", "jpeg"):
        if (path := sequence / f"{number}.{suffix}").exists():
            return path
    raise FileNotFoundError(f"{sequence} has no image {number}.ppm, .png or .jpg")


def _sized(path: Path, short_side: int | None = None, long_side: int | None = None) -> tuple[View, np.ndarray]:
    """A view with the given short or long side, and the map to it from the stored pixels."""
    stored = stored_size(path)
    size = scaled(stored, short_side / min(stored) if short_side else long_side / max(stored) if long_side else 1)
    return View(path, size), resizing(stored, size)


def _numbers(fields: list[str], count: int, where: str) -> np.ndarray:
    try:
        return np.array(fields, float).reshape(count)
    except ValueError as error:
        raise ValueError(f"{where} should hold {count} numbers") from error
