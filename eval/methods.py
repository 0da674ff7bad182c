"""Methods by name: a peer, or an s3match preset with settings, as in `balanced:solver=spectral,refine=False`."""

import ast
import hashlib
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np

import s3match
from eval.results import Matches
from eval.sets import cache_folder
from s3match.storage import load_tensors, save_tensors

PEERS = ("sift", "xfeat", "aliked", "xfeat+lighterglue", "aliked+lightglue")
PRESETS = ("fast", "balanced", "accurate")
CACHE_VERSION = 1  # raise it when a peer's settings change


class Method(Protocol):
    def extract(self, image: np.ndarray) -> Any:
        """Features of an RGB uint8 image, with `keypoints` (N, 2)."""

    def match(self, a: Any, b: Any) -> Matches:
        """Matches between two images' features."""

    def match_images(self, a: np.ndarray, b: np.ndarray) -> Matches:
        """The whole job, from pixels, as it is timed."""


def parse(name: str) -> tuple[str, dict[str, Any]]:
    """A method's base name and its settings. A value is a Python literal, or else text."""
    base, _, listed = name.partition(":")
    if base not in PEERS + PRESETS:
        raise ValueError(f"unknown method {base!r}: choose from {', '.join(PEERS + PRESETS)}")
    if listed and base in PEERS:
        raise ValueError(f"{base} is a peer, and takes no settings")
    settings = {}
    for item in re.split(r",(?=\w+=)", listed) if listed else []:
        key, equals, value = item.partition("=")
        if not equals:
            raise ValueError(f"{item!r} in {name!r} should be setting=value")
        try:
            settings[key] = ast.literal_eval(value)
        except ValueError, SyntaxError:
            settings[key] = value
    return base, settings


def load(name: str, device: str | None, cached: bool = False) -> Method:
    """With `cached`, a peer's results are kept on disk. Ours never are: they change with the code."""
    base, settings = parse(name)
    if base in PRESETS:
        return Ours(base, device, **settings)
    from eval.peers import Peer

    peer = Peer(base, device)
    return CachedPeer(peer, base) if cached else peer


class Ours:
    def __init__(self, preset: str, device: str | None, solver: str = "auto", **settings: Any) -> None:
        self.matcher, self.solver = s3match.Matcher(preset=preset, device=device, **settings), solver

    def extract(self, image: np.ndarray) -> Any:
        return self.matcher.extract(image)

    def match(self, a: Any, b: Any) -> Matches:
        found = self.matcher.match(a, b, solver=self.solver)
        return Matches(found.points_a, found.points_b, found.scores, found.solver)

    match_images = match


class Stored(NamedTuple):
    keypoints: np.ndarray
    descriptors: np.ndarray
    size: np.ndarray
    digest: str


class CachedPeer:
    """Features are stored by extractor and pixel content, so `aliked` and `aliked+lightglue` share theirs."""

    def __init__(self, peer: Method, name: str) -> None:
        self.peer, self.name = peer, name
        self.match_images = peer.match_images
        libraries = f"kornia-{version('kornia')}-opencv-{cv2.__version__}"
        self.folder = cache_folder() / "peers" / f"{CACHE_VERSION}-{libraries}"
        self.folder.mkdir(parents=True, exist_ok=True)

    def extract(self, image: np.ndarray) -> Stored:
        digest = hashlib.sha256(repr(image.shape).encode() + image.tobytes()).hexdigest()[:24]
        path = self.folder / f"{self.name.partition('+')[0]}-{digest}.safetensors"
        return Stored(digest=digest, **_remembered(path, lambda: self.peer.extract(image)))

    def match(self, a: Stored, b: Stored) -> Matches:
        path = self.folder / f"{self.name}-{a.digest}-{b.digest}.safetensors"
        return Matches(**_remembered(path, lambda: self.peer.match(a, b)))


def _remembered(path: Path, compute: Callable[[], NamedTuple]) -> dict[str, Any]:
    """The fields of `compute()`, read from `path` if it was ever run."""
    if not path.exists():
        fields = compute()._asdict()
        texts = {name: fields.pop(name) for name in list(fields) if isinstance(fields[name], str)}
        save_tensors(path, "peer result", CACHE_VERSION, fields, texts)
    arrays, texts = load_tensors(path, "peer result", CACHE_VERSION)
    return arrays | texts
