"""Corresponding points between photos. Names load on first use, because importing torch takes a second."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from s3match import graph as graph
    from s3match.features import Features as Features
    from s3match.landmarks import match_keypoints as match_keypoints
    from s3match.matcher import Matcher as Matcher
    from s3match.matcher import match as match
    from s3match.matches import Matches as Matches
    from s3match.settings import Settings as Settings
    from s3match.sfm.pipeline import export as export
    from s3match.sfm.pipeline import reconstruct as reconstruct

__version__ = "0.4.0"
_MODULES = {
    "match": "matcher",
    "Matcher": "matcher",
    "Matches": "matches",
    "Features": "features",
    "Settings": "settings",
    "match_keypoints": "landmarks",
    "reconstruct": "sfm.pipeline",
    "export": "sfm.pipeline",
}
__all__ = [*_MODULES, "graph"]


def __getattr__(name: str) -> Any:
    if name == "graph":
        return import_module("s3match.graph")
    if name not in _MODULES:
        raise AttributeError(f"module 's3match' has no attribute {name!r}")
    return getattr(import_module(f"s3match.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
