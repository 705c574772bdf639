"""Compares every stage of the compiler with eager PyTorch.

If one differs, it names the first that does, and the first line of the model at which it does.
"""

from argparse import ArgumentParser, Namespace

import numpy as np

from torchloom.base.errors import InputError
from torchloom.program import Program
from torchloom.runtime.arrays import torch_tensors
from torchloom.runtime.saved import obstacle_to_loading, read_saved
from torchloom.tools import models
from torchloom.tools.data.samples import ADVICE, Sample, add_sample_arguments
from torchloom.tools.messages import printable


def add_arguments(parser: ArgumentParser) -> None:
    add_sample_arguments(parser)


def run(options: Namespace) -> int:
    program = models.open_program(options.model)
    sample = Sample(models.parameters(program._signature), options)
    print(printable(f"checking with {sample.description}"), flush=True)
    try:
        # Call it first: an input that the program refuses, such as a size that export ruled out, is
        # not a bug in a pass.
        models.call(program, sample.arguments)
        is_saved = models.is_saved(options.model)
        obstacle = is_saved and obstacle_to_loading(read_saved(options.model))
        print(_report(options.model, sample, program if is_saved and not obstacle else None))
        if obstacle:
            print(f"saved code: not checked, because {obstacle}")
    except InputError as error:
        raise InputError(f"{error}; {ADVICE}" if sample.is_random else str(error)) from None
    return 0


def _report(model: str, sample: Sample, saved: Program | None) -> str:
    from torchloom.checker import check_module

    module, calling = models.open_module(model)
    inputs = [
        torch_tensors().from_numpy(x.copy("K")) if isinstance(x, np.ndarray) else x
        for x in sample.arguments
    ]
    return check_module(module, inputs, model, calling, saved)
