"""The MODEL of a command line."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torchloom
from torchloom.program import Program
from torchloom.runtime.nesting import fill
from torchloom.runtime.signature import Signature, TensorSpec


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


def parameters(signature: Signature) -> dict[str, TensorSpec]:
    return {spec.name: spec for spec in signature.inputs}


def call(program: Program, arguments: Sequence[Any]) -> Any:
    """Calls `program` with a flat list, and with the constants that were compiled in."""
    return program(**fill(program._calling.parameters, arguments))
