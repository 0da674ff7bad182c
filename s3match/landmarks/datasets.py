"""Readers for Willow ObjectClass and PASCAL VOC keypoints, in their published layouts."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

import numpy as np
import scipy.io

Split = Literal["train", "test"]

WILLOW_POINTS = 10
WILLOW_TRAINING_IMAGES = 20  # of each class
VOC_FOLDERS = ("TrainVal/VOCdevkit/VOC2011", "VOCdevkit/VOC2011", "VOC2011")
VOC_LAST_CLEAN_YEAR = 2008  # of the class `person`


@dataclass(frozen=True, eq=False)
class Annotation:
    """One object. Landmarks of one kind of object correspond where their names agree."""

    image: Path
    kind: str
    points: np.ndarray  # (N, 2)
    names: tuple[str, ...]

    def reordered(self, order: np.ndarray) -> Annotation:
        return replace(self, points=self.points[order], names=tuple(self.names[index] for index in order))

    def by_position(self) -> Annotation:
        """The order of landmarks in a file gives away their correspondence; this order does not depend on it."""
        return self.reordered(np.lexsort(self.points.T))

    def shared_with(self, other: Annotation) -> np.ndarray:
        """The true matches (K, 2)."""
        return np.argwhere(np.array(self.names)[:, None] == np.array(other.names))


def read_annotations(folder: Path, split: Split) -> list[Annotation]:
    """The objects of a folder in either layout; none if it is in neither."""
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder")
    return read_voc(folder, split) if any(folder.glob("annotations/*/*.xml")) else read_willow(folder, split)


def read_willow(folder: Path, split: Split) -> list[Annotation]:
    """CLASS/NAME.mat beside NAME.png or NAME.jpg, at any depth. Files without all ten points are left out."""
    objects = []
    for kind in sorted({path.parent for path in folder.rglob("*.mat")}):
        found = [_willow_object(path) for path in sorted(kind.glob("*.mat"))]
        whole = [item for item in found if len(item.points) == WILLOW_POINTS]
        objects += whole[:WILLOW_TRAINING_IMAGES] if split == "train" else whole[WILLOW_TRAINING_IMAGES:]
    return objects


def _willow_object(path: Path) -> Annotation:
    try:
        x, y = scipy.io.loadmat(path)["pts_coord"]
        points = np.asarray_chkfinite(np.stack([x, y], 1), float)
    except (KeyError, ValueError, IndexError, OSError, scipy.io.matlab.MatReadError) as error:
        raise ValueError(f"{path} does not hold a finite 2 x N `pts_coord`") from error
    images = [image for suffix in (".png", ".jpg") if (image := path.with_suffix(suffix)).is_file()]
    if not images:
        raise FileNotFoundError(f"{path} has no .png or .jpg beside it")
    return Annotation(images[0], path.parent.name, points, tuple(map(str, range(len(points)))))


def read_voc(folder: Path, split: Split) -> list[Annotation]:
    """Berkeley's annotations/CLASS/IMAGE_OBJECT.xml, beside VOC2011, whose train and val lists give the splits.

    As is usual, difficult, occluded and truncated objects are left out, and so are people after 2008.
    """
    roots = [root for name in VOC_FOLDERS if (root := folder / name).is_dir()]
    if not roots:
        raise FileNotFoundError(f"{folder} has keypoint annotations, but none of {', '.join(VOC_FOLDERS)}")
    listed = set((roots[0] / "ImageSets/Main" / ("train.txt" if split == "train" else "val.txt")).read_text().split())
    objects = []
    for path in sorted(folder.glob("annotations/*/*.xml")):
        if path.stem.rpartition("_")[0] in listed:
            try:
                objects += _voc_objects(path, roots[0])
            except (ElementTree.ParseError, KeyError, IndexError, ValueError) as error:
                raise ValueError(f"{path}, or its image's annotation, is malformed: {error}") from error
    return objects


def _voc_objects(path: Path, root: Path) -> list[Annotation]:
    image, _, number = path.stem.rpartition("_")
    outline = ElementTree.parse(root / "Annotations" / f"{image}.xml").findall("object")[int(number) - 1]
    hard = any(int(outline.findtext(flag) or 0) for flag in ("difficult", "occluded", "truncated"))
    keypoints = [node.attrib for node in ElementTree.parse(path).findall("keypoints/keypoint")]
    if hard or not keypoints or (path.parent.name == "person" and int(image[:4]) > VOC_LAST_CLEAN_YEAR):
        return []
    points = np.asarray_chkfinite([[float(point["x"]), float(point["y"])] for point in keypoints])
    names = tuple(point["name"] for point in keypoints)
    return [Annotation(root / "JPEGImages" / f"{image}.jpg", path.parent.name, points, names)]
