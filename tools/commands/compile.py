"""Compiles a model into a saved program, or into a library for C.

The suffix of OUT decides: .loom for `torchloom.load` and `torchloom run`; .o or .so for C, with a
header beside it.
"""

import argparse
from pathlib import Path

from torchloom.base.errors import CompileError
from torchloom.tools.messages import refusal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .pt2, .mlir, .onnx or .loom file")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="OUT")
    parser.add_argument("--target", help="x86_64 or aarch64, on Linux; default: this machine's")
    parser.add_argument(
        "--cpu",
        help="x86-64, x86-64-v2, -v3 (AVX2) or -v4 (AVX-512), generic or native; "
        "default: native, or with --target generic",
    )
    parser.add_argument("--name", help="the prefix of the C names; default: from OUT")


def run(options: argparse.Namespace) -> int:
    from torchloom.base.target import target_named
    from torchloom.driver import shipping

    model, output = Path(options.model), options.output
    target = target_named(options.target, options.cpu)
    if output.suffix not in (".loom", ".o", ".so"):
        raise refusal(output, "the output must end in .loom, .o or .so")
    if output.exists() and model.exists() and output.samefile(model):
        raise refusal(output, "the output would overwrite the model")
    if output.suffix != ".loom":
        header = shipping.write_library(model, output, target, options.name)
        print(f"wrote {output} and {header}")
    elif options.name:
        raise CompileError("--name applies only to a library for C")
    else:
        shipping.write_program(model, output, target)
        print(f"wrote {output}")
    return 0
