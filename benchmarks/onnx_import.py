"""Times each network compiled from its ONNX export against the same one compiled from PyTorch."""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from timing import median_times
from workloads import MODELS

import torchloom

EXPORTERS = {
    "torch.export": {"dynamo": True},
    "TorchScript, opset 11": {"dynamo": False, "opset_version": 11},
}


def contenders(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> dict[str, partial]:
    programs = {"torch": torchloom.compile(module, inputs)}
    for name, options in EXPORTERS.items():
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            path = Path(folder, "model.onnx")
            try:
                torch.onnx.export(module, inputs, path, verbose=False, **options)
            except torch.onnx.OnnxExporterError:
                continue
            programs[name] = torchloom.compile(path)
    return {name: partial(program, *inputs) for name, program in programs.items()}


def row(name: str, times: dict[str, float]) -> str:
    ratios = (f"{times[e] / times['torch']:.2f}x" if e in times else "-" for e in EXPORTERS)
    return f"| {name} | {times['torch'] * 1e3:.1f} | {' | '.join(ratios)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    names = parser.parse_args().names
    print(f"| Network | From PyTorch, ms | {' | '.join(EXPORTERS)} |")
    print("|---" * (2 + len(EXPORTERS)) + "|")
    for name in names or MODELS:
        print(row(name, median_times(contenders(*MODELS[name]()))), flush=True)


if __name__ == "__main__":
    main()
