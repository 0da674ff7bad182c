"""Write hloc's files for a folder of photos, and read them as hloc does: python examples/hloc_files.py PHOTOS OUT

They replace hloc's extraction, pairing and matching. With hloc installed, go on with:

    hloc.reconstruction.main(out / "sfm", photos, out / "pairs.txt", out / "features.h5", out / "matches.h5")
"""

import sys
from pathlib import Path

import h5py
import numpy as np

import s3match


def main(photos: str, out: str) -> None:
    s3match.export(photos, out, format="hloc")
    with h5py.File(Path(out, "features.h5")) as features, h5py.File(Path(out, "matches.h5")) as matches:
        for line in Path(out, "pairs.txt").read_text("utf-8").splitlines():
            a, b = line.split()
            partners = matches[a.replace("/", "-")][b.replace("/", "-")]["matches0"][()]  # -1 is unmatched
            points_a = features[a]["keypoints"][()][partners >= 0]
            points_b = features[b]["keypoints"][()][partners[partners >= 0]]
            print(f"{a} to {b}, matches and median shift:", len(points_a), *np.median(points_b - points_a, 0).round(1))


if __name__ == "__main__":
    main(*sys.argv[1:])
