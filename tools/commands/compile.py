"""Compiles a model into a saved program, or into a library for C.

The suffix of OUT decides: .loom for `torchloom.load` and `torchloom run`; .o or .so for C, with a
header beside it.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from torchloom.base.errors import CompileError
from torchloom.base.options import check_tune
from torchloom.runtime.calling import Calling
from torchloom.tools import models
from torchloom.tools.data.samples import Sample, add_sample_arguments
from torchloom.tools.messages import refusal

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from torchloom.driver.tuning import Tuning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sample_arguments(parser)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="OUT")
    parser.add_argument("--target", help="x86_64 or aarch64, on Linux; default: this machine's")
    parser.add_argument(
        "--cpu",
        help="x86-64, x86-64-v2, -v3 (AVX2) or -v4 (AVX-512), generic or native; for int8 also "
        "x86-64-v3-vnni, x86-64-v4-vnni or aarch64-dotprod; "
        "default: native, or with --target generic",
    )
    parser.add_argument("--name", help="the prefix of the C names; default: from OUT")
    parser.add_argument(
        "--tune",
        type=float,
        metavar="SECONDS",
        help="search that long for faster plans, by timing them on the INPUTs or random ones",
    )
    models.add_threads_argument(parser)


def _tuning(options: argparse.Namespace, module: "ModuleOp", calling: Calling) -> "Tuning | None":
    from torchloom.driver.examples import input_specs
    from torchloom.driver.tuning import Tuning

    if not options.tune:
        return None
    sample = Sample({spec.name: spec for spec in input_specs(module, calling) if spec}, options)
    return Tuning(options.tune, sample.arguments, options.threads)


def run(options: argparse.Namespace) -> int:
    from torchloom.base.target import target_named
    from torchloom.driver import shipping

    model, output = Path(options.model), options.output
    target, tuning = target_named(options.target, options.cpu), partial(_tuning, options)
    check_tune(options.tune)
    if options.tune is None and (options.inputs or options.shape or options.threads):
        raise CompileError("INPUTs, --shape and --threads apply only with --tune")
    if output.suffix not in (".loom", ".o", ".so"):
        raise refusal(output, "the output must end in .loom, .o or .so")
    if output.exists() and model.exists() and output.samefile(model):
        raise refusal(output, "the output would overwrite the model")
    if output.suffix != ".loom":
        header = shipping.write_library(model, output, target, options.name, tuning)
        print(f"wrote {output} and {header}")
    elif options.name:
        raise CompileError("--name applies only to a library for C")
    else:
        shipping.write_program(model, output, target, tuning)
        print(f"wrote {output}")
    return 0
