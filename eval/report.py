"""Results as Markdown tables and as JSON."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from eval import truth
from eval.metrics import MMA_THRESHOLDS_PX, SCORE_BINS, Record
from eval.sets import SETS, SUITE
from s3match.storage import atomic

FORMAT_VERSION = 1
MIN_BIN_MATCHES = 20

BySet = dict[str, list[Record]]
Results = dict[str, BySet]  # by method
Cell = str | int | float | None


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Markdown, padded so that it also reads well on a terminal."""
    lines = [[_text(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths, strict=True)) + " |" for line in lines)


def estimator_protocol(seeds: int) -> str:
    return (
        f"Estimator: PoseLib, seeds 0 to {seeds - 1}, at most {truth.MAX_ITERATIONS} iterations; "
        f"{truth.HOMOGRAPHY_THRESHOLD_PX:g} px for homographies; {truth.EPIPOLAR_THRESHOLD_PX:g} px and at least "
        f"{truth.MIN_EPIPOLAR_ITERATIONS} iterations for pose. Under {truth.MIN_MATCHES} matches is a failure, "
        "and failures count."
    )


def scores(by_set: BySet) -> dict[str, float]:
    """Each set's figure and, after the last of its four sets, the suite's."""
    figures = {}
    for name, records in by_set.items():
        figures[name] = SETS[name].score([record.errors for record in records])
        if name in SUITE and figures.keys() >= set(SUITE):
            figures["suite"] = float(np.mean([figures[part] for part in SUITE]))
    return figures


def accuracy_table(results: Results) -> str:
    figures = {method: scores(by_set) for method, by_set in results.items()}
    names = list(next(iter(figures.values())))
    rows = [[method, *row.values()] for method, row in figures.items()]
    legend = "; ".join(f"{name}: {SETS[name].label}" for name in names if name in SETS)
    return f"{table(['Method', *names], rows)}\n\n{legend}."


def kind_table(results: Results, name: str) -> str:
    counts = Counter(record.kind for record in next(iter(results.values()))[name])
    rows = [
        [method, *(SETS[name].score([r.errors for r in by_set[name] if r.kind == kind]) for kind in counts)]
        for method, by_set in results.items()
    ]
    return table(["Method", *(f"{kind} ({count})" for kind, count in counts.items())], rows)


def quality_table(results: Results) -> str:
    header = ["Method", "Set", "Matches", "Correct", "Precision %", "Coverage %", "Answered by"]
    return table(header, [[method, name, *_quality(records)] for method, name, records in _by_set_first(results)])


def planar_table(by_method: dict[str, list[Record]]) -> str:
    header = ["Method", "Repeatability %", *(f"MMA@{threshold} px" for threshold in MMA_THRESHOLDS_PX)]
    rows = [
        [method, *100 * np.mean([[record.repeatability or 0, *record.accuracies] for record in records], axis=0)]
        for method, records in by_method.items()
    ]
    return table(header, rows)


def calibration_table(results: Results) -> str:
    groups = _by_set_first(results)
    if len(groups) > len(results):
        groups += [(method, "all", sum(by_set.values(), [])) for method, by_set in results.items()]
    header = ["Method", "Set", *(f"{index / SCORE_BINS:.1f}+" for index in range(SCORE_BINS))]
    return table(header, [[method, name, *_calibration(records)] for method, name, records in groups])


def markdown(results: Results, seeds: int) -> str:
    names = list(next(iter(results.values())))
    sections = {"Accuracy": f"{accuracy_table(results)}\n\n{estimator_protocol(seeds)}"}
    for name in names:
        if name in ("rotation", "scale", "hard"):
            sections[f"{name.capitalize()} by kind, {SETS[name].label}"] = kind_table(results, name)
    sections["Matches, mean of a pair"] = quality_table(results)
    if "planar" in names:
        sections["Planar keypoints"] = planar_table({method: by_set["planar"] for method, by_set in results.items()})
    sections["Calibration: percent correct (matches) by score"] = calibration_table(results)
    return "\n".join(f"## {title}\n\n{body}\n" for title, body in sections.items())


def slug(name: str) -> str:
    """A name that is safe in a file name."""
    return re.sub(r"[^\w+=.-]+", "_", name)[-120:]


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def save_json(path: Path, results: Results) -> None:
    """Scores and per-pair records. A failure's infinite error is written as null."""
    content = {
        method: {
            "scores": scores(by_set),
            "pairs": {name: [_finite_fields(record) for record in records] for name, records in by_set.items()},
        }
        for method, by_set in results.items()
    }
    write_text(path, json.dumps({"version": FORMAT_VERSION, "methods": content}, allow_nan=False))


def load_suite_scores(path: Path) -> dict[str, float]:
    """By method, from a file that `save_json` wrote."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if content["version"] > FORMAT_VERSION:
            raise ValueError("newer format")
        return {method: result["scores"]["suite"] for method, result in content["methods"].items()}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a results.json with suite scores, in format {FORMAT_VERSION}") from error


def _finite_fields(record: Record) -> dict[str, object]:
    return asdict(record) | {"errors": [error if np.isfinite(error) else None for error in record.errors]}


def _by_set_first(results: Results) -> list[tuple[str, str, list[Record]]]:
    names = next(iter(results.values()))
    return [(method, name, by_set[name]) for name in names for method, by_set in results.items()]


def _quality(records: list[Record]) -> list[Cell]:
    def mean(figure: Callable[[Record], float]) -> float:
        return float(np.mean([figure(record) for record in records]))

    precisions = [record.correct / record.matches for record in records if record.matches]
    solvers = Counter(record.solver for record in records).most_common()
    return [
        round(mean(lambda record: record.matches)),
        round(mean(lambda record: record.correct)),
        100 * float(np.mean(precisions)) if precisions else None,
        100 * mean(lambda record: record.coverage),
        ", ".join(f"{solver} {count / len(records):.0%}" for solver, count in solvers),
    ]


def _calibration(records: list[Record]) -> list[Cell]:
    totals = np.sum([record.matches_by_score for record in records], axis=0)
    correct = np.sum([record.correct_by_score for record in records], axis=0)
    return [f"{100 * c / n:.0f} ({n})" if n >= MIN_BIN_MATCHES else None for c, n in zip(correct, totals, strict=True)]


def _text(cell: object) -> str:
    return "" if cell is None else f"{cell:.1f}" if isinstance(cell, float) else str(cell).replace("|", "\\|")
