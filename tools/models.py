"""The MODEL of a command line."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import torchloom
from torchloom.program import Program
from torchloom.runtime.calling import Calling
from torchloom.runtime.nesting import fill
from torchloom.runtime.signature import Signature, TensorSpec

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp


def add_threads_argument(parser: ArgumentParser) -> None:
    def count(text: str) -> int:
        if not text.isdecimal() or not 1 <= int(text) <= 4096:
            raise ArgumentTypeError(f"expected a number from 1 to 4096, but got '{text}'")
        return int(text)

    parser.add_argument("--threads", type=count, metavar="N", help="default: all usable cores")


def is_saved(model: str) -> bool:
    return Path(model).suffix.lower() == ".loom"


def open_program(model: str, backend: str = "native", threads: int | None = None) -> Program:
    opener = torchloom.load if is_saved(model) else torchloom.compile
    return opener(model, backend=backend, threads=threads)


def open_module(model: str) -> tuple["ModuleOp", Calling]:
    """The model as it is imported, to be compiled for this machine."""
    from torchloom.dialects.targets import set_target
    from torchloom.driver.compilation import import_entry, parse_source
    from torchloom.driver.signatures import flat_calling
    from torchloom.runtime.saved import read_saved

    calling: Calling | None
    if is_saved(model):
        source, calling, *_ = read_saved(model)
        module = parse_source(source)
    else:
        module, calling = import_entry(model, None, None)
    set_target(module, None)
    return module, calling or flat_calling(module)


def parameters(signature: Signature) -> dict[str, TensorSpec]:
    return {spec.name: spec for spec in signature.inputs}


def call(program: Program, arguments: Sequence[Any]) -> Any:
    """Calls `program` with a flat list, and with the constants that were compiled in."""
    if (tensors := program._tensors) is None:
        return program(**fill(program._calling.parameters, arguments))
    from torchloom.base.torch_internals import pytree

    device = tensors.device
    moved = pytree.tree_map_only(
        np.ndarray, lambda x: tensors.from_numpy(x.copy("K")).to(device), arguments
    )
    results = program(**fill(program._calling.parameters, moved))
    return pytree.tree_map_only(tensors.torch.Tensor, tensors.to_numpy, results)
