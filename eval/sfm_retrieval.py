"""What retrieval keeps of exhaustive matching, with the photos of several scenes mixed in one folder."""

import argparse
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

import s3match
from eval import commands, report
from eval.report import Cell
from s3match.sfm.pairs import parts

BEST = 10
HEADER = ("Scene", "Images", "Parts, exhaustive", "Parts, retrieval", "Ten best pairs kept, %")
Pairs = Mapping[tuple[str, str], int]


def compare(names: Sequence[str], exhaustive: Pairs, retrieved: Pairs) -> list[Cell]:
    """The cells from "Images" on, for one scene's `names`."""
    index, kept = {name: number for number, name in enumerate(names)}, []
    for name in names:
        own = sorted((pair for pair, count in exhaustive.items() if count and name in pair), key=exhaustive.__getitem__)
        kept += [bool(retrieved.get(pair)) for pair in own[-BEST:]]
    graphs = [
        [(index[a], index[b]) for (a, b), count in pairs.items() if count and a in index and b in index]
        for pairs in (exhaustive, retrieved)
    ]
    return [len(names), *(len(set(parts(len(names), graph))) for graph in graphs), 100 * float(np.mean(kept))]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="+", type=Path, metavar="SCENE", help="folders of JPEGs")
    parser.add_argument("--out", type=Path, help="a folder that keeps the matches for another run")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as work:
        images, listed, out = Path(work, "images"), Path(work, "pairs.txt"), options.out or Path(work, "out")
        scenes = {s.name: sorted(f"{s.name}/{path.name}" for path in s.glob("*.jpg")) for s in options.scenes}
        for scene in options.scenes:
            (images / scene.name).mkdir(parents=True)
            for name in scenes[scene.name]:
                shutil.copyfile(scene.parent / name, images / name)
        listed.write_text("".join(f"{a} {b}\n" for names in scenes.values() for a, b in combinations(names, 2)))
        exhaustive, retrieved = (s3match.export(images, out, pairs=how, progress=True) for how in (listed, "retrieval"))
    rows = [[scene, *compare(names, exhaustive.pairs, retrieved.pairs)] for scene, names in scenes.items()]
    print(report.table(HEADER, rows))


if __name__ == "__main__":
    commands.launch(main)
