"""torchvision's detectors with random weights, scaled to find boxes as trained ones do."""

import io
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from contenders import THREADS, Call
from torch import Tensor, nn
from torchvision.models import get_model
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor

import torchloom


def detector(name: str, image: Tensor, **options: Any) -> nn.Module:
    """Each layer's results are about as large on `image` as its inputs are."""
    torch.manual_seed(0)
    model = get_model(name, weights=None, weights_backbone=None, **options)
    model.eval().requires_grad_(False)
    hooks = []
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            spread = 0.3 if "bbox" in path or "regression" in path else 1.0
            hooks.append(layer.register_forward_hook(partial(_scale, spread, set())))
    model([image])
    for hook in hooks:
        hook.remove()
    # Most boxes are background, which is class 0.
    for layer in model.modules():
        if isinstance(layer, FastRCNNPredictor):
            layer.cls_score.weight *= 1.5
    if name.startswith("ssd"):
        for head in model.head.classification_head.module_list:
            *_, last = head.modules()
            last.bias[:: model.head.classification_head.num_columns] += 9
    return model


def _scale(spread: float, seen: set[nn.Module], layer: Any, inputs: Any, result: Tensor) -> Tensor:
    if layer in seen or not result.numel():
        return result
    seen.add(layer)
    nn.init.normal_(layer.weight)
    bias, layer.bias = layer.bias, None
    layer.weight *= spread / layer.forward(*inputs).std()
    layer.bias = bias
    return layer.forward(*inputs)


def exported(model: nn.Module, image: Tensor, is_dynamic: bool) -> bytes:
    """By the TorchScript exporter, which is the only one that takes these models."""
    file, axes = io.BytesIO(), {"image": [1, 2]} if is_dynamic else None
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["image"], "dynamic_axes": axes}
        torch.onnx.export(model, ([image],), file, dynamo=False, opset_version=17, **names)
    return file.getvalue()


def from_onnx(graph: bytes, image: Tensor) -> Call:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "detector.onnx")).write_bytes(graph)
        return partial(torchloom.compile(path), image)


def onnxruntime(graph: bytes, image: Tensor) -> Call:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 4
    session = ort.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return partial(session.run, None, {"image": image.numpy()})
