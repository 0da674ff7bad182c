import numpy as np
import onnxruntime
import torch

from s3match.onnx import export_onnx
from s3match.weights import load_weights


@torch.no_grad()
def test_onnx_agrees_with_torch_at_other_sizes(tmp_path, photos):
    export_onnx(tmp_path)
    extractor, attention = (
        onnxruntime.InferenceSession(tmp_path / f"{name}.onnx") for name in ("extractor", "attention")
    )
    network, coarse = load_weights().network.eval(), []
    for height, width, count in (160, 240, 50), (304, 112, 9):
        grey = torch.tensor(photos["a"][None, None, :height, :width, 1] / 255, dtype=torch.float32)
        points = torch.rand(1, count, 2, generator=torch.Generator().manual_seed(0)) * 110
        levels, logits = network.unet(grey)
        outputs = extractor.run(None, {"grey": grey.numpy(), "points": points.numpy()})
        for output, expected in zip(outputs, (logits, network.describe(levels, points), levels[-1]), strict=True):
            np.testing.assert_allclose(output, expected, atol=3e-3, rtol=1e-3)
        coarse.append(levels[-1])
    outputs = attention.run(None, {"coarse_a": coarse[0].numpy(), "coarse_b": coarse[1].numpy()})
    for output, expected in zip(outputs, network.attend(*coarse), strict=True):
        np.testing.assert_allclose(output, expected, atol=3e-3, rtol=1e-3)
