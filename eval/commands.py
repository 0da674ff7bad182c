"""What the commands share: their options, and one-line errors."""

import argparse
import sys
from collections.abc import Callable, Sequence

from eval import methods
from eval.runner import SEEDS


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} should be at least 1")
    return int(text)


def method_name(text: str) -> str:
    try:
        methods.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def new_parser(description: str | None, default_methods: Sequence[str] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    if default_methods:
        names = ", ".join(methods.PEERS + methods.PRESETS)
        explanation = f"{names}; a preset takes settings, as in balanced:solver=spectral,refine=False"
        parser.add_argument("--methods", nargs="+", type=method_name, default=default_methods, help=explanation)
    parser.add_argument("--device", help="cpu or cuda; CUDA when present if unset")
    return parser


def add_accuracy_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=positive, default=1, help="worker processes")
    parser.add_argument("--seeds", type=positive, default=SEEDS, help="runs of the estimator on each pair")
    parser.add_argument("--no-cache", action="store_true", help="neither read nor store the peers' results")


def hardware(device_name: str | None) -> str:
    import torch

    from s3match.devices import resolve_device

    device = resolve_device(device_name)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{name}, threads: {torch.get_num_threads()}, torch {torch.__version__}"


def launch(main: Callable[[], None]) -> None:
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
