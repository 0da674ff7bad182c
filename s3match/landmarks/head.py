"""The trained part of the landmark matcher: SCGM's graph encoder and a back end."""

from dataclasses import asdict, dataclass
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from s3match.graph.association import AssociationGraph
from s3match.graph.spline import SplineEncoder
from s3match.landmarks.backbone import STENCIL, BackboneSettings
from s3match.landmarks.backends import BbgmBackend, NgmBackend
from s3match.landmarks.cues import FIXED_CUES, fixed_cues, stack_cues
from s3match.landmarks.graphs import Landmarks, all_candidates, nearest_edges
from s3match.storage import FilePath, load_tensors, save_tensors

KIND, FORMAT_VERSION = "landmark weights", 1
SHIPPED = Path(str(files("s3match") / "weights" / "landmarks.safetensors"))
BACKENDS = {"ngm": NgmBackend, "bbgm": BbgmBackend}
LEARNED_CUES = 4
REDUCED = 48  # channels of each of a node's five samples
EMBEDDING = 64
SPLINE_WIDTH = 16
EDGE_REACH = 2.0  # the offset at the spline kernel's border, in spreads
DROPOUT = 0.25
CUE_NOISE = 1.0  # in training, where the encoder has seen every object and is more reliable than it will be in use


@dataclass(frozen=True)
class Settings:
    backend: str = "ngm"
    backbone: BackboneSettings = BackboneSettings()

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise ValueError(f"unknown back end {self.backend!r}; choose from {', '.join(BACKENDS)}")


class Nodes(NamedTuple):
    embeddings: Tensor  # (P, N, EMBEDDING)
    scores: Tensor  # (P, N) logits of being a landmark, not an arbitrary place


class Prediction(NamedTuple):
    graph: AssociationGraph
    plans: list[Tensor]  # (P, C) assignments; the last is the answer
    nodes_a: Nodes
    nodes_b: Nodes


class NodeEncoder(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.reduce = nn.Linear(dim, REDUCED)
        self.merge = nn.Sequential(
            nn.Dropout(DROPOUT),
            nn.Linear(len(STENCIL) * REDUCED, 2 * EMBEDDING),
            nn.GELU(),
            nn.Linear(2 * EMBEDDING, EMBEDDING + 1),
        )
        self.spline = SplineEncoder(EMBEDDING, SPLINE_WIDTH)
        self.projection = nn.Sequential(nn.Linear(EMBEDDING, EMBEDDING), nn.ReLU(), nn.Linear(EMBEDDING, EMBEDDING))

    def forward(self, nodes: Landmarks) -> Nodes:
        pairs, _, _, dim = nodes.features.shape
        # Dropping the same channels from all of a graph's samples imitates another object of the kind.
        kept = F.dropout(nodes.features.new_full((pairs, 1, 1, dim), dim**0.5), DROPOUT, self.training)
        x = self.merge(self.reduce(nodes.features * kept).flatten(2))
        offsets, neighbours, edge_valid = nearest_edges(nodes)
        return Nodes(self.spline(x[..., 1:], offsets / EDGE_REACH, neighbours, edge_valid), x[..., 0])


class Head(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.encoder = NodeEncoder(settings.backbone.dim)
        self.backend = BACKENDS[settings.backend](FIXED_CUES + LEARNED_CUES)

    def forward(self, a: Landmarks, b: Landmarks, informed: Tensor, labels: Tensor | None = None) -> Prediction:
        """Where `informed` (P,) is false the back end sees nothing of the encoder, so nothing of the trained kinds."""
        nodes_a, nodes_b = self.encoder(a), self.encoder(b)
        graph, fixed = all_candidates(a.valid, b.valid), fixed_cues(a, b)
        similarity = F.normalize(nodes_a.embeddings, dim=-1) @ F.normalize(nodes_b.embeddings, dim=-1).mT
        learned = [4 * similarity - 2, nodes_a.scores[:, :, None] / 2, nodes_b.scores[:, None] / 2]
        if self.training:
            level = CUE_NOISE * torch.rand_like(similarity[:, :1, :1])
            learned = [cue + level * torch.randn_like(cue) for cue in learned]
        informed = informed[:, None, None]
        cues = torch.cat([fixed, stack_cues([*learned, torch.ones_like(similarity)]) * informed[..., None]], -1)
        similarity = torch.where(informed, similarity, fixed[..., 0] / 4)
        plans = self.backend(a, b, graph, cues.flatten(1, 2), similarity.flatten(1), labels)
        return Prediction(graph, plans, nodes_a, nodes_b)


def save_head(path: FilePath, head: Head) -> None:
    arrays = {name: tensor.numpy(force=True) for name, tensor in head.state_dict().items()}
    save_tensors(path, KIND, FORMAT_VERSION, arrays, asdict(head.settings))


def load_head(path: FilePath = SHIPPED) -> Head:
    """The head in this file, on the CPU."""
    arrays, settings = load_tensors(path, KIND, FORMAT_VERSION)
    try:
        with torch.device("meta"):  # allocates nothing, and leaves the caller's random state alone
            head = Head(Settings(settings["backend"], BackboneSettings(**settings["backbone"])))
        head.load_state_dict({name: torch.from_numpy(array).float() for name, array in arrays.items()}, assign=True)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} does not fit this version's landmark head") from error
    return head.eval()


def cached_head(path: FilePath, device: torch.device) -> Head:
    """Loaded once in a process, and again if the file changes."""
    return _cached_head(Path(path).resolve(), Path(path).stat().st_mtime_ns, device)


@lru_cache(maxsize=4)
def _cached_head(path: Path, modified: int, device: torch.device) -> Head:
    return load_head(path).to(device)
