"""Build the `hard` set from scenes that are held out of training."""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from eval import commands, scenes
from eval.scenes import Photo
from eval.sets import cache_folder
from eval.views import Size, resize, resizing, scaled, size_of, write_rgb

RECONSTRUCTED = ("building_04", "building_09", "dim_cyprus")
ROOM = "hololens_room"
PAIRS_PER_SCENE = 9  # of each kind
ROOM_PAIRS = 40  # of each kind
MAX_PARALLAX_DEGREES = 80
MIN_SCENE_OVERLAP = 0.4
ROOM_OVERLAP = (0.15, 0.45)  # the smaller share of either photo that the other sees
MIN_ROOM_PARALLAX_DEGREES = 8  # with less, the direction of travel is too uncertain to score
ZOOMS = (2, 4)
TILTS = (2, 3)
SHARED_STRIP = 0.3  # of the common points
BLUR_PX = (5, 11)

Photos = tuple[Photo, Photo]
Edit = Callable[[Photo, Photo, float, Generator], Photos]  # the number is a strength, from 0 to 1


def unchanged(a: Photo, b: Photo, strength: float, rng: Generator) -> Photos:
    return a, b


def zoom(a: Photo, b: Photo, strength: float, rng: Generator) -> Photos:
    """b shows a detail of a. Both end at one size, part way between the detail's and the whole's."""
    factor, size = np.interp(strength, (0, 1), ZOOMS), size_of(b.image)
    detail = np.array(scaled(size, 1 / factor))
    centre = np.median(b.project(_common(a, b))[0], axis=0)
    start = np.clip(centre - detail / 2 + rng.uniform(-0.2, 0.2, 2) * detail, 0, size - detail).astype(int)
    final = scaled(size, factor**-0.5)
    return _resized(a, final), _resized(_cropped(b, start, start + detail), final)


def tilt(a: Photo, b: Photo, strength: float, rng: Generator) -> Photos:
    """b is foreshortened along one axis, as a surface is when it is seen from the side."""
    size = np.array(size_of(b.image))
    size[rng.integers(2)] /= np.interp(strength, (0, 1), TILTS)
    return a, _resized(b, (int(size[0]), int(size[1])))


def relight(a: Photo, b: Photo, strength: float, rng: Generator) -> Photos:
    """b gets hard shadows, uneven coloured light, a steep tone curve and sensor noise."""

    def field(cells: int) -> np.ndarray:
        return resize(rng.standard_normal((cells, cells)), size_of(b.image))

    shadows = cv2.GaussianBlur(np.where(field(6) + 0.25 * field(32) > 0, 0.55 - 0.25 * strength, 1), (0, 0), 1)
    light = (shadows * np.exp(0.3 * field(4)))[..., None] * rng.uniform(0.7, 0.95, 3)
    relit = np.clip(b.image / np.percentile(b.image, 90) * light, 0, 1) ** (1.2 + 0.4 * strength)
    return a, replace(b, image=_noisy(255 * relit, 4 + 4 * strength, rng))


def crop_apart(a: Photo, b: Photo, strength: float, rng: Generator) -> Photos:
    """a keeps its left and b its right, so that only a strip is in both."""
    common, half = _common(a, b), SHARED_STRIP * (1 - strength / 2) / 2
    right_a = int(np.quantile(a.project(common)[0][:, 0], 0.5 + half))
    left_b = int(np.quantile(b.project(common)[0][:, 0], 0.5 - half))
    return _cropped(a, (0, 0), (right_a, len(a.image))), _cropped(b, (left_b, 0), size_of(b.image))


def blur(a: Photo, b: Photo, strength: float, rng: Generator) -> Photos:
    """Each photo is shaken in its own direction. The kernel is centred, so the ground truth holds."""

    def shaken(photo: Photo) -> Photo:
        reach = BLUR_PX[1] // 2 + 1
        angle, length = rng.uniform(0, np.pi), np.interp(strength, (0, 1), BLUR_PX)
        y, x = np.mgrid[-reach : reach + 1, -reach : reach + 1]
        along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
        kernel = np.exp(-(across**2) / 2) * (np.abs(along) <= length / 2)
        return replace(photo, image=_noisy(cv2.filter2D(photo.image, cv2.CV_32F, kernel / kernel.sum()), 2, rng))

    return shaken(a), shaken(b)


def scene_pairs(photos: Sequence[Photo], rng: Generator) -> Iterator[tuple[str, Photos]]:
    """The scene's widest pairs as they are, and edits of others from its wider half."""
    usable = [pair for pair in combinations(photos, 2) if _usable(*pair, (MIN_SCENE_OVERLAP, 1))]
    usable.sort(key=lambda pair: -_parallax(*pair))
    yield from _edited("wide", unchanged, usable[:PAIRS_PER_SCENE], rng)
    wider = usable[PAIRS_PER_SCENE : PAIRS_PER_SCENE + len(usable) // 2]
    for kind, edit in {"zoom": zoom, "tilt": tilt, "relit": relight, "overlap": crop_apart}.items():
        yield from _edited(kind, edit, [wider[i] for i in rng.permutation(len(wider))[:PAIRS_PER_SCENE]], rng)


def room_pairs(photos: Sequence[Photo], rng: Generator) -> Iterator[tuple[str, Photos]]:
    """Pairs with little overlap, as they are and blurred."""
    usable = [pair for pair in combinations(photos, 2) if _usable(*pair, ROOM_OVERLAP)]
    usable = [usable[i] for i in rng.permutation(len(usable)) if _parallax(*usable[i]) >= MIN_ROOM_PARALLAX_DEGREES]
    yield from _edited("room", unchanged, usable[:ROOM_PAIRS], rng)
    yield from _edited("blur", blur, usable[ROOM_PAIRS : 2 * ROOM_PAIRS], rng)


def write_pairs(folder: Path, pairs: Sequence[tuple[str, Photos]]) -> None:
    """The `pairs.txt` layout, with a subfolder for each kind. `folder` appears only when it is complete."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        draft, lines = Path(temporary) / "set", []
        for number, (kind, (a, b)) in enumerate(pairs):
            (draft / kind).mkdir(parents=True, exist_ok=True)
            names = [f"{kind}/{number:03d}_{photo.name}.jpg" for photo in (a, b)]
            for name, photo in zip(names, (a, b), strict=True):
                write_rgb(draft / name, photo.image)
            numbers = np.concatenate([a.K, b.K, b.world_to_camera @ np.linalg.inv(a.world_to_camera)], axis=None)
            lines.append(" ".join([*names, "0", "0", *(f"{value:.9g}" for value in numbers)]) + "\n")
        (draft / "pairs.txt").write_text("".join(lines))
        draft.rename(folder)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, metavar="SCENES", help=f"holds {', '.join([*RECONSTRUCTED, ROOM])}")
    parser.add_argument("--out", type=Path, default=cache_folder() / "hard", help="default: where the benchmark looks")
    options = parser.parse_args(arguments)
    if options.out.exists():
        raise FileExistsError(f"{options.out} exists: remove it to build the set again")
    rng, room = np.random.default_rng(0), scenes.read_scan(options.scenes / ROOM)
    pairs = [pair for name in RECONSTRUCTED for pair in scene_pairs(scenes.reconstruct(options.scenes / name), rng)]
    pairs += room_pairs(room, rng)
    write_pairs(options.out, pairs)
    print(f"Wrote {len(pairs)} pairs to {options.out}")


def _edited(kind: str, edit: Edit, pairs: Sequence[Photos], rng: Generator) -> Iterator[tuple[str, Photos]]:
    for (a, b), strength in zip(pairs, np.linspace(0, 1, len(pairs)), strict=True):
        yield kind, edit(a, b, strength, rng)


def _common(a: Photo, b: Photo) -> np.ndarray:
    """World points that one photo sees, and that are in the other's view."""
    return np.vstack([a.points[b.project(a.points)[1]], b.points[a.project(b.points)[1]]])


def _parallax(a: Photo, b: Photo) -> float:
    """The median angle between the two photos' rays to a common point, in degrees."""
    rays_a, rays_b = (_common(a, b) - photo.centre for photo in (a, b))
    sines, cosines = np.linalg.norm(np.cross(rays_a, rays_b), axis=1), (rays_a * rays_b).sum(axis=1)
    return float(np.degrees(np.median(np.arctan2(sines, cosines))))


def _usable(a: Photo, b: Photo, overlaps: tuple[float, float]) -> bool:
    """Upside-down pairs are left to the rotation set."""
    upright = a.world_to_camera[1, :3] @ b.world_to_camera[1, :3] > 0.5
    overlap = min(b.project(a.points)[1].mean(), a.project(b.points)[1].mean())
    return bool(upright and overlaps[0] <= overlap <= overlaps[1] and _parallax(a, b) <= MAX_PARALLAX_DEGREES)


def _resized(photo: Photo, size: Size) -> Photo:
    return replace(photo, image=resize(photo.image, size), K=resizing(size_of(photo.image), size) @ photo.K)


def _cropped(photo: Photo, start: Size | np.ndarray, end: Size | np.ndarray) -> Photo:
    K = photo.K.copy()
    K[:2, 2] -= start
    return replace(photo, image=photo.image[start[1] : end[1], start[0] : end[0]], K=K)


def _noisy(image: np.ndarray, sigma: float, rng: Generator) -> np.ndarray:
    return np.clip(image + rng.normal(0, sigma, image.shape), 0, 255).round().astype(np.uint8)


if __name__ == "__main__":
    commands.launch(main)
