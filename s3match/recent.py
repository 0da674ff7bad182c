"""The features of the images that a long list of pairs has lately used."""

import hashlib
import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from s3match.extraction import Prepared
from s3match.features import Features
from s3match.images import Grey, ImageLike, read_grey
from s3match.plotting import Backdrop

RECENT_BYTES = 2**29
Input = ImageLike | Features


class Side(NamedTuple):
    features: Features
    backdrop: Backdrop


def backdrop_of(features: Features) -> Backdrop:
    return Backdrop(features.size, features.grey.numpy(force=True))


class Recent:
    """`read` takes an image and its role; `extract` takes what `read` gave, for a batch of images."""

    def __init__(
        self,
        read: Callable[[Input | Grey, str], Features | Prepared],
        extract: Callable[[list[Features | Prepared]], list[Features]],
    ) -> None:
        self.read, self.extract = read, extract
        self.sides: dict[Hashable, Side] = {}  # in order of use
        self.waiting: dict[Hashable, Features | Prepared] = {}
        self.held = 0  # bytes

    def add(self, image: Input, role: str) -> Hashable:
        """The image's key. It follows content, which is read now, as a source of frames may refill a buffer or file."""
        source: Input | Grey = image
        if isinstance(image, Features):
            key: Hashable = image
        elif isinstance(image, str | os.PathLike):
            status = Path(image).stat()
            key = Path(image).absolute(), status.st_mtime_ns, status.st_size
        else:
            source = read_grey(image, None, role)
            key = source.pixels.shape, *(hashlib.sha256(part.data).digest() for part in source if part is not None)
        if key in self.sides:
            self.sides[key] = self.sides.pop(key)
        elif key not in self.waiting:
            self.waiting[key] = self.read(source, role)
        return key

    def take(self, pairs: Sequence[tuple[Hashable, Hashable]]) -> list[tuple[Side, Side]]:
        """The sides of all the keys added since the last call."""
        images, self.waiting = self.waiting, {}
        for (key, image), features in zip(images.items(), self.extract(list(images.values())), strict=True):
            backdrop = Backdrop(image.size, image.grey) if isinstance(image, Prepared) else backdrop_of(image)
            self.sides[key] = Side(features, backdrop.compressed())
            self.held += features.nbytes
        taken = [(self.sides[key_a], self.sides[key_b]) for key_a, key_b in pairs]
        while self.held > RECENT_BYTES and len(self.sides) > 1:
            self.held -= self.sides.pop(next(iter(self.sides))).features.nbytes
        return taken
