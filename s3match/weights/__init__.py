"""Weights files: a network, and the SCGM that was trained on it, with their sizes and a format version."""

import hashlib
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from s3match.graph.scgm import Scgm
from s3match.network.model import Architecture, Network
from s3match.storage import FilePath, load_tensors, save_tensors

FORMAT = 1
SHIPPED = Path(str(files(__name__) / "photos.safetensors"))


class Weights(NamedTuple):
    network: Network
    scgm: Scgm | None
    fingerprint: str  # of the network


def save_weights(path: FilePath, network: Network, scgm: Scgm | None = None) -> None:
    parts = torch.nn.ModuleDict({"network": network} | ({"scgm": scgm} if scgm else {}))
    arrays = {name: tensor.numpy(force=True) for name, tensor in parts.state_dict().items()}
    save_tensors(path, "weights", FORMAT, arrays, {"architecture": asdict(network.architecture)})


def load_weights(path: FilePath | None = None) -> Weights:
    """Trainable float32 modules on the CPU, from `path` or else the shipped file."""
    path = SHIPPED if path is None else path
    arrays, settings = load_tensors(path, "weights", FORMAT)
    try:
        sizes: dict[str, Any] = {
            name: tuple(size) if isinstance(size, list) else size for name, size in settings["architecture"].items()
        }
        with torch.device("cpu"), torch.random.fork_rng([]):
            network = Network(Architecture(**sizes))
            scgm = Scgm(network.architecture.descriptor) if any(name.startswith("scgm.") for name in arrays) else None
        parts = torch.nn.ModuleDict({"network": network} | ({"scgm": scgm} if scgm else {}))
        parts.float().load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    except (KeyError, TypeError, RuntimeError, AttributeError, ValueError, IndexError) as error:
        raise ValueError(f"the weights in {path} do not fit s3match's network") from error
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError(f"the weights in {path} hold NaN or infinity")
    digest = hashlib.sha256()
    for name in sorted(name for name in arrays if name.startswith("network.")):
        digest.update(arrays[name].tobytes())
    return Weights(network, scgm, digest.hexdigest()[:16])
