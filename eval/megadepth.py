"""Relative pose on MegaDepth-1500, read from its published pair lists."""

import json
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from eval import commands, published, report
from eval.datasets import Pair, pose_pair

LONG_SIDE = 1600
THRESHOLDS_DEGREES = (5, 10, 20)
PUBLISHED_PAIRS = 1500

Entry = tuple[str, str, np.ndarray, np.ndarray, np.ndarray]  # two paths, K_a, K_b and the a-to-b pose


def read_list(file: Path, allow_pickle: bool = False) -> list[Entry]:
    """A `.json` list, or a scene's `.npz`, which is a pickle."""
    if file.suffix == ".npz" and not allow_pickle:
        raise ValueError(f"{file} is a pickle, and reading it can run code: pass --allow-pickle if you trust it")
    try:
        entries = list(_pickled_entries(file) if file.suffix == ".npz" else _json_entries(file))
    except (ValueError, LookupError, TypeError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(f"{file} is not a MegaDepth pair list ({error!r})") from error
    if not entries:
        raise ValueError(f"{file} lists no pairs")
    return entries


def read_pairs(folder: Path, lists: Sequence[Path], long_side: int | None, allow_pickle: bool = False) -> list[Pair]:
    return [pose_pair(folder, *entry, long_side) for file in lists for entry in read_list(file, allow_pickle)]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = published.new_parser(__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="holds Undistorted_SfM/")
    parser.add_argument("lists", type=Path, nargs="+", metavar="LIST", help="megadepth_1500.json, or the .npz files")
    parser.add_argument("--long-side", type=commands.positive, default=LONG_SIDE, help="images are resized to it")
    parser.add_argument("--allow-pickle", action="store_true", help="read .npz lists, which can run code")
    options = parser.parse_args(arguments)
    pairs = read_pairs(options.folder, options.lists, options.long_side, options.allow_pickle)
    print(
        f"MegaDepth layout: {len(pairs)} pairs (MegaDepth-1500 has {PUBLISHED_PAIRS}), "
        f"long side {options.long_side} px.\n"
        "Error: the larger of the rotation angle and the sign-free translation angle.\n"
        f"{report.estimator_protocol(options.seeds)}\n"
        "Figures from another estimator or image size are not comparable.\n"
    )
    groups = {"all": ""} | {pair.kind: pair.kind for pair in pairs}
    print(published.auc_table(published.evaluate(options, "MegaDepth", pairs), THRESHOLDS_DEGREES, "°", groups))


def _json_entries(file: Path) -> Iterator[Entry]:
    for item in json.loads(file.read_bytes()):
        name_a, name_b = item["pair_names"]
        K_a, K_b = np.array([item["K0"], item["K1"]], float).reshape(2, 3, 3)
        yield name_a, name_b, K_a, K_b, np.array(item["T_0to1"], float).reshape(4, 4)


def _pickled_entries(file: Path) -> Iterator[Entry]:
    scene = dict(np.load(file, allow_pickle=True))
    names, intrinsics, world_to_camera = scene["image_paths"], scene["intrinsics"], scene["poses"]
    for (a, b), *_ in scene["pair_infos"]:
        yield names[a], names[b], intrinsics[a], intrinsics[b], world_to_camera[b] @ np.linalg.inv(world_to_camera[a])


if __name__ == "__main__":
    commands.launch(main)
