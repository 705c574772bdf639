"""Times int8 networks against ONNX Runtime, on the files that its quantizer writes.

Both use as many threads as the process has cores. For one thread, start it with `taskset -c 0`.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import quantizing
import timm
import torch
from contenders import THREADS, Call
from onnxruntime.quantization import QuantFormat, QuantType
from timing import median_times
from torchvision import models

import torchloom

# Each with the side of its images
NETWORKS: dict[str, tuple[Callable[[], torch.nn.Module], int]] = {
    "resnet18": (models.resnet18, 224),
    "resnet50": (models.resnet50, 224),
    "mobilenet_v2": (models.mobilenet_v2, 224),
    "inception_v4": (partial(timm.create_model, "inception_v4"), 299),
}


def files(name: str, options: argparse.Namespace) -> tuple[Path, Path]:
    """The float model and the quantized one. They are made unless the folder has them."""
    constructor, side = NETWORKS[name]
    form = QuantFormat.QOperator if options.qoperator else QuantFormat.QDQ
    # On x86, ONNX Runtime is faster with activations that have no sign.
    activations = QuantType.QInt8 if options.signed else QuantType.QUInt8
    source = options.folder / f"{name}.onnx"
    path = options.folder / f"{name}_{form.name}_{activations.name}.onnx"
    if not source.exists():
        torch.manual_seed(0)
        quantizing.export(quantizing.enlivened(constructor()), quantizing.photos(side)[0], source)
    if not path.exists():
        settings = {"quant_format": form, "activation_type": activations, "per_channel": True}
        quantizing.quantize(source, path, quantizing.photos(side), **settings)
    return source, path


def onnxruntime(path: Path, image: Any, is_precise: bool = False) -> Call:
    """Without VNNI its sums saturate, unless it is asked to be precise."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 4
    if is_precise:
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    return partial(session.run, None, {"x": image})


def distance(result: Any, reference: Any) -> float:
    return float(np.linalg.norm(result - reference) / np.linalg.norm(reference))


def measured(name: str, options: argparse.Namespace) -> tuple[str, float]:
    """A row of the table, and our speed as a multiple of ONNX Runtime's."""
    source, path = files(name, options)
    image = quantizing.photos(NETWORKS[name][1])[0].numpy()
    ours = partial(torchloom.compile(path), image)
    [theirs], [exact] = onnxruntime(path, image, is_precise=True)(), onnxruntime(source, image)()
    error, noise = distance(ours(), theirs), distance(theirs, exact)
    # One rounding that goes the other way spreads, until all are as if drawn anew. Both results are
    # then as far from the float model's, and up to the square root of 2 times that from each other.
    if not (distance(ours(), exact) < 1.2 * noise and error < 2**0.5 * noise):
        raise SystemExit(f"torchloom is wrong on {name}: it differs by {error:.1%}")
    times = median_times({"ours": ours, "theirs": onnxruntime(path, image)})
    speed = times["theirs"] / times["ours"]
    cells = name, f"{times['ours'] * 1e3:.2f}", f"{speed:.2f}x", f"{error:.1%}", f"{noise:.1%}"
    return f"| {' | '.join(cells)} |", speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NETWORKS))
    parser.add_argument("--qoperator", action="store_true", help="the QOperator format, not QDQ")
    parser.add_argument("--signed", action="store_true", help="int8 activations, not uint8")
    parser.add_argument("--folder", type=Path, help="keeps the ONNX files there for the next run")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NETWORKS):
        parser.error(f"no such networks: {', '.join(unknown)}")
    os.environ["TORCHLOOM_CACHE_BYTES"] = "0"
    differences = "From ONNX Runtime's result to ours | To the float model's"
    print(f"| Threads: {THREADS} | Ours, ms | Times ONNX Runtime's speed | {differences} |")
    print("|---" * 5 + "|")
    speeds = []
    with tempfile.TemporaryDirectory() as scratch:
        options.folder = options.folder or Path(scratch)
        options.folder.mkdir(parents=True, exist_ok=True)
        for name in options.names or NETWORKS:
            row, speed = measured(name, options)
            print(row, flush=True)
            speeds.append(speed)
    print(f"| Geometric mean | | {statistics.geometric_mean(speeds):.2f}x | | |")


if __name__ == "__main__":
    main()
