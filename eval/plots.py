"""Cumulative error curves, pictures of matches, and accuracy against time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from eval.datasets import Pair
from eval.methods import PEERS
from eval.report import Results
from eval.runner import Outcome
from eval.sets import SETS

DRAWN_MATCHES = 150
CURVE_REACH = 2  # times the set's threshold


def cumulative_errors(path: Path, results: Results) -> None:
    names = list(next(iter(results.values())))
    figure = Figure(figsize=(3.6 * len(names), 4), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        steps = np.linspace(0, CURVE_REACH * SETS[name].threshold, 200)
        for method, by_set in results.items():
            errors = np.ravel([record.errors for record in by_set[name]])
            axes.plot(steps, 100 * (errors <= steps[:, None]).mean(axis=1), label=_plain(method))
        axes.axvline(SETS[name].threshold, color="grey", linestyle=":")
        axes.set(title=name, xlabel=f"error ({SETS[name].unit.strip()})", ylabel="% of pairs", ylim=(0, 101))
    figure.legend(handles=list(axes.lines[: len(results)]), loc="outside lower center", ncols=len(names))
    figure.savefig(path, dpi=110)


def worst_pairs(path: Path, pairs: Sequence[Pair], outcomes: Sequence[Outcome], name: str, count: int) -> None:
    """The pairs of set `name` with the largest errors. Correct matches are green, and the others red."""
    errors = np.median([record.errors for record, _ in outcomes], axis=1)
    worst = np.argsort(-errors, kind="stable")[:count]
    rows = (len(worst) + 1) // 2
    figure = Figure(figsize=(16, 3.6 * rows), layout="constrained")
    for place, index in enumerate(worst.tolist(), 1):
        pair, (record, matches) = pairs[index], outcomes[index]
        a, b = pair.a.pixels(), pair.b.pixels()
        canvas = np.full((max(len(a), len(b)), a.shape[1] + b.shape[1], 3), 255, np.uint8)
        canvas[: len(a), : a.shape[1]], canvas[: len(b), a.shape[1] :] = a, b
        drawn = np.random.default_rng(0).permutation(record.matches)[:DRAWN_MATCHES]
        points_a, points_b = matches.points_a[drawn], matches.points_b[drawn]
        correct = pair.truth.residuals(pair.a.restore(points_a), pair.b.restore(points_b)) <= SETS[name].correct_px
        lines = np.stack([points_a, points_b + [a.shape[1], 0]], axis=1)
        axes = figure.add_subplot(rows, 2, place)
        axes.imshow(canvas)
        axes.add_collection(LineCollection(list(lines), colors=np.where(correct, "lime", "red"), linewidths=0.6))
        summary = f"{errors[index]:.1f}{SETS[name].unit}, {record.correct} of {record.matches} correct, {record.solver}"
        axes.set_title(_plain(f"{pair.name}: {summary}"), fontsize=9)
        axes.set_axis_off()
    figure.savefig(path, dpi=100)


def accuracy_against_time(path: Path, milliseconds: dict[str, float], suite_scores: dict[str, float]) -> None:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for method, time in milliseconds.items():
        if method in suite_scores:
            point, peer = (time, suite_scores[method]), method in PEERS
            axes.scatter(*point, color="grey" if peer else "tab:red", zorder=3)
            label = method if peer else f"s3match\n{_plain(method)}"
            axes.annotate(label, point, xytext=(0, 7), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="time a pair (ms)", ylabel="suite score")
    axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=ScalarFormatter(), minor_formatter=NullFormatter()
    )
    axes.margins(0.14)
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=130)


def _plain(text: str) -> str:
    """Matplotlib reads text between dollar signs as mathematics."""
    return text.replace("$", r"\$")
