"""`match_keypoints` on Willow ObjectClass or PASCAL VOC keypoints, beside its untrained backbone.

python -m eval.landmarks DATA
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial import Delaunay
from torch.nn import functional as F

from eval.report import table
from s3match.devices import resolve_device
from s3match.graph import solve
from s3match.images import read_rgb
from s3match.landmarks.backbone import Backbone, load_backbone
from s3match.landmarks.datasets import Annotation, read_annotations
from s3match.landmarks.head import SHIPPED, load_head
from s3match.landmarks.matching import View, describe, match_views, stack_views

CHUNK = 16  # pairs


class Edges(NamedTuple):
    """The affinity of two matches: (product of their cosines) ** power * (floor + agreement of the edge vectors)."""

    tolerance: float  # of an edge's squared length
    floor: float
    power: float


# The best of 14 settings on Willow's training split, without outliers and with.
CLEAN_EDGES, NOISY_EDGES = Edges(0.5, 1.0, 0.5), Edges(0.2, 0.0, 1.0)


@dataclass(frozen=True)
class Problem:
    a: View
    b: View
    truth: np.ndarray  # (K, 2)


Problems = dict[str, list[Problem]]  # by class
Method = Callable[[Sequence[View], Sequence[View]], list[np.ndarray]]


def add_outliers(rng: np.random.Generator, item: Annotation, shape: tuple[int, ...], count: int) -> Annotation:
    """Adds points that match nothing: half of them, rounded up, in the landmarks' hull, and the rest anywhere."""
    if not count:
        return item
    on_object = (count + 1) // 2
    repeated = np.tile(item.points, (4, 1))  # with Qhull's joggling, even one point has a triangulation
    corners = repeated[Delaunay(repeated, qhull_options="QJ").simplices]
    areas = np.abs(np.linalg.det(corners[:, 1:] - corners[:, :1])) + 1e-9
    chosen = corners[rng.choice(len(corners), on_object, p=areas / areas.sum())]
    inside = (rng.dirichlet(np.ones(3), on_object)[..., None] * chosen).sum(1)
    anywhere = rng.uniform(0, np.array(shape[1::-1]) - 1, (count - on_object, 2))
    names = tuple(f"outlier {number}" for number in rng.integers(2**62, size=count))
    return replace(item, points=np.vstack([item.points, inside, anywhere]), names=item.names + names)


def make_problems(
    backbone: Backbone, objects: Sequence[Annotation], outliers: int, pairs: int, intersection: bool = False
) -> Problems:
    """Up to `pairs` random pairs of each class, with the nodes shuffled. Each object is encoded once."""
    problems: Problems = {}
    for number, kind in enumerate(sorted({item.kind for item in objects})):
        members = [item for item in objects if item.kind == kind]
        every = [pair for pair in combinations(members, 2) if set(pair[0].names) & set(pair[1].names)]
        chosen = [every[index] for index in np.random.default_rng(number).permutation(len(every))[:pairs]]
        encoded = {}
        for item in {item for pair in chosen for item in pair}:
            rng, image = np.random.default_rng([number, members.index(item), outliers]), read_rgb(item.image)
            noisy = add_outliers(rng, item, image.shape, outliers)
            noisy = noisy.reordered(rng.permutation(len(noisy.points)))
            encoded[item] = noisy, describe(backbone, image, noisy.points)
        if chosen:
            problems[kind] = [_problem(*encoded[a], *encoded[b], intersection) for a, b in chosen]
    return problems


def _problem(a: Annotation, view_a: View, b: Annotation, view_b: View, intersection: bool) -> Problem:
    truth = a.shared_with(b)
    if intersection:
        kept_a, kept_b = np.sort(truth.T)
        view_a, view_b = View(view_a.patches, view_a.points[kept_a]), View(view_b.patches, view_b.points[kept_b])
        truth = truth.argsort(0).argsort(0)
    return Problem(view_a, view_b, truth)


def run(method: Method, problems: Problems) -> dict[str, list[np.ndarray]]:
    return {
        kind: [
            matches
            for chunk in (some[start : start + CHUNK] for start in range(0, len(some), CHUNK))
            for matches in method([problem.a for problem in chunk], [problem.b for problem in chunk])
        ]
        for kind, some in problems.items()
    }


def score(answers: dict[str, list[np.ndarray]], problems: Problems, f1: bool) -> list[float]:
    """Each class's mean accuracy or F1 (§5.1) in percent, then their mean. A landmark left unmatched is an error."""
    figures = []
    for kind, some in problems.items():
        values = []
        for matches, problem in zip(answers[kind], some, strict=True):
            right = (matches[:, None] == problem.truth).all(-1).sum()
            values.append(2 * right / (len(matches) + len(problem.truth)) if f1 else right / len(problem.truth))
        figures.append(100 * float(np.mean(values)))
    return [*figures, float(np.mean(figures))]


def untrained(views_a: Sequence[View], views_b: Sequence[View], edges: Edges | None) -> list[np.ndarray]:
    """Complete matchings, best match first, from the frozen features and, with `edges`, the points' layouts."""
    answers = []
    for view_a, view_b in zip(views_a, views_b, strict=True):
        a, b = stack_views([view_a]), stack_views([view_b])
        features_a, features_b = (F.normalize(side.features[0, :, 0], dim=-1).cpu() for side in (a, b))
        support = (features_a @ features_b.T).clamp(min=0)
        matches = np.stack(linear_sum_assignment(support, maximize=True), 1)
        if edges:
            edges_a, edges_b = ((side.layout[0, :, None] - side.layout[0]).cpu() for side in (a, b))
            dot = torch.einsum("ikx,jlx->ijkl", edges_a, edges_b)
            length = edges_a.square().sum(-1)[:, None, :, None] + edges_b.square().sum(-1)[None, :, None]
            affinity = ((2 * dot - length) / (edges.tolerance * length + 0.02)).exp().reshape(support.numel(), -1)
            affinity = torch.outer(support.flatten(), support.flatten()) ** edges.power * (affinity + edges.floor)
            matches = solve(affinity, len(support), support.shape[1], balance=False)
            support = affinity[:, matches[:, 0] * support.shape[1] + matches[:, 1]].sum(1).view_as(support)
        answers.append(matches[np.argsort(-support.numpy()[tuple(matches.T)])])
    return answers


def best_cut(answers: dict[str, list[np.ndarray]], problems: Problems, f1: bool) -> list[float]:
    """The score with the best number of ranked matches kept. That number is chosen on the test pairs themselves."""
    longest = max(len(matches) for some in answers.values() for matches in some)
    cuts = ({kind: [m[:keep] for m in some] for kind, some in answers.items()} for keep in range(longest + 1))
    return max((score(cut, problems, f1) for cut in cuts), key=lambda figures: figures[-1])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder in the Willow or the VOC layout")
    parser.add_argument("--weights", type=Path, default=SHIPPED, help="default: the shipped head")
    parser.add_argument("--outliers", type=int, nargs="+", default=[0, 5, 10], help="added to each side")
    parser.add_argument("--pairs", type=int, default=200, help="of each class, at most")
    parser.add_argument("--split", choices=["test", "train"], default="test")
    parser.add_argument("--all-keypoints", action="store_true", help="keep VOC keypoints that one object lacks")
    parser.add_argument("--device")
    args = parser.parse_args(argv)

    device = resolve_device(args.device)
    head, objects = load_head(args.weights).to(device), read_annotations(args.data, args.split)
    backbone = load_backbone(head.settings.backbone, device)
    for outliers in args.outliers:
        f1 = bool(outliers) or args.all_keypoints
        problems = make_problems(backbone, objects, outliers, args.pairs, intersection=not f1)
        if not problems:
            parser.error(f"{args.data} has no two {args.split} objects of one class in the Willow or VOC layout")
        rows = {
            name: best_cut(run(partial(untrained, edges=edges), problems), problems, f1)
            for name, edges in [("Untrained", None), ("Untrained, with edges", NOISY_EDGES if f1 else CLEAN_EDGES)]
        }
        rows["match_keypoints"] = score(run(partial(match_views, head), problems), problems, f1)
        if not f1:
            complete = run(partial(match_views, head, outliers=False), problems)
            rows["match_keypoints, outliers=False"] = score(complete, problems, f1)
        title = f"{'F1' if f1 else 'Accuracy'}, {outliers} outliers, {sum(map(len, problems.values()))} pairs"
        print(table([title, *problems, "Mean"], [[name, *row] for name, row in rows.items()]), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
