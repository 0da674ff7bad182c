"""What each part of s3match adds: one table of a preset without it."""

from collections.abc import Sequence
from pathlib import Path

from eval import benchmark, commands, report
from eval.methods import PRESETS

REMOVALS = {
    "without attention": "attention=False",
    "without multi-scale descriptors": "scales=(1.0,)",
    "without SCGM (spectral solver)": "solver=spectral",
    "without refinement": "refine=False",
    "without alignment": "align=False",
    "features alone (nearest neighbours)": "solver=nearest,attention=False",
}


def variants(preset: str, twins: Sequence[Path] = ()) -> dict[str, str]:
    """Method names by row label."""
    removals = dict(REMOVALS)
    # Without that loss the attended score is untrained, so neither twin uses attention.
    for label, path in zip(("twin with", "twin without"), twins, strict=False):
        removals[f"{label} the quality-score loss"] = f"attention=False,weights={str(path)!r}"
    return {preset: preset} | {label: f"{preset}:{settings}" for label, settings in removals.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = commands.new_parser(__doc__)
    benchmark.add_set_options(parser, ["suite"])
    parser.add_argument("--preset", choices=PRESETS, default="balanced", help="the preset to take apart")
    explanation = "two weights files from equal runs, with and without the quality-score loss"
    parser.add_argument("--twins", type=Path, nargs=2, default=[], metavar=("WITH", "WITHOUT"), help=explanation)
    options = parser.parse_args(arguments)
    for path in options.twins:
        if not path.exists():
            raise FileNotFoundError(f"there is no {path}")
    rows = variants(options.preset, options.twins)
    results = benchmark.evaluate(options, list(rows.values()))
    print(report.accuracy_table({label: results[method] for label, method in rows.items()}))


if __name__ == "__main__":
    commands.launch(main)
