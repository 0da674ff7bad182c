"""The network as two ONNX models that take any image size. Needs the `onnx` extra."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim

from s3match.network.model import Network
from s3match.storage import FilePath, atomic
from s3match.weights import load_weights


class _Extractor(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, grey: Tensor, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        levels, logits = self.network.unet(grey)
        return logits, self.network.describe(levels, points), levels[-1]


def export_onnx(folder: FilePath, weights: FilePath | None = None) -> None:
    """Write FOLDER/extractor.onnx and FOLDER/attention.onnx, in float32.

    The extractor maps `grey` (1, 1, H, W) in 0-1, with H and W multiples of 16, and `points` (1, N, 2) to score
    `logits` (1, H, W), `descriptors` (1, N, D) and the `coarse` map. Attention maps two coarse maps to attended ones.
    """
    network = load_weights(weights).network.freeze(torch.device("cpu"), torch.float32)
    network = network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    channels, any_size = network.architecture.channels[-1], {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    models = {
        "extractor": (
            _Extractor(network).eval(),
            {"grey": torch.zeros(1, 1, 96, 128), "points": torch.zeros(1, 7, 2)},
            ({2: 16 * Dim("rows", min=2), 3: 16 * Dim("columns", min=2)}, {1: Dim.DYNAMIC}),
            ["logits", "descriptors", "coarse"],
        ),
        "attention": (
            network.attend,
            {"coarse_a": torch.zeros(1, channels, 6, 8), "coarse_b": torch.zeros(1, channels, 7, 9)},
            (any_size, any_size),
            ["attended_a", "attended_b"],
        ),
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, (model, inputs, shapes, outputs) in models.items():
        with atomic(Path(folder) / f"{name}.onnx") as temporary:
            torch.onnx.export(
                model,
                tuple(inputs.values()),
                temporary,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=shapes,
                external_data=False,
                verbose=False,
            )
