"""Arguments for `check`, `explain` and tuning: the INPUTs, and seeded random ones for the rest."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

import numpy as np

from torchloom.base.errors import InputError
from torchloom.runtime.arrays import NUMPY
from torchloom.runtime.signature import TensorSpec, describe
from torchloom.tools.data.arguments import Arguments, Input, Specs, add_input_arguments
from torchloom.tools.messages import Notes

ADVICE = "give INPUTs, or other sizes with --shape"

_BATCH, _SIZE = 2, 64

Shape = tuple[int, ...]


def add_sample_arguments(parser: ArgumentParser) -> None:
    def shape(text: str) -> tuple[str, Shape]:
        name, _, sizes = text.rpartition("=")
        if not re.fullmatch(r"\d{1,10}([x,]\d{1,10})*", sizes):
            raise ArgumentTypeError(f"expected sizes such as 1x3x480x640, but got '{sizes}'")
        return name, tuple(map(int, re.split("[x,]", sizes)))

    def seed(text: str) -> int:
        return abs(int(text))

    add_input_arguments(parser)
    group = parser.add_argument_group("random arguments, for parameters without an INPUT")
    group.add_argument(
        "--shape",
        type=shape,
        action="append",
        default=[],
        metavar="[NAME=]1x3x480x640",
        help=f"of the next dynamic one (default: a batch of {_BATCH}, and {_SIZE} elsewhere)",
    )
    group.add_argument("--seed", type=seed, default=0)


class Sample:
    """`arguments`, each laid out as the program reads it, and a `description` of them."""

    def __init__(self, specs: Specs, options: Namespace) -> None:
        inputs = [Input.parse(word, specs) for word in options.inputs]
        given = Arguments(inputs, specs, options, Notes()).values
        missing = {name: spec for name, spec in specs.items() if name not in given}
        shapes, generator = _shapes(missing, options.shape), np.random.default_rng(options.seed)
        self.is_random, self.files = bool(missing), [text for _, text in inputs]
        self.arguments: list[Any] = []
        parts = []
        for name, spec in specs.items():
            x = given[name] if name in given else _random(spec, shapes[name], generator)
            self.arguments.append(x if spec.is_scalar else NUMPY.laid_out(x, spec)[0])
            shown = x if spec.is_scalar else describe(spec.dtype, x.shape)
            parts.append(f"{name} = {'random ' * (name in missing and not spec.is_scalar)}{shown}")
        self.description = ", ".join(parts) or "no arguments"


def _shapes(specs: Specs, requests: list[tuple[str, Shape]]) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for name, shape in sorted(requests, key=lambda request: not request[0]):
        name = name or next((n for n in specs if n not in shapes and not specs[n].is_static), "")
        if name not in specs:
            raise InputError(
                f"--shape needs a dynamic parameter {name + ' ' * bool(name)}without an INPUT"
            )
        if not specs[name].accepts(shape):
            raise InputError(f"{name} is {specs[name]}, but --shape says {list(shape)}")
        shapes[name] = shape
    return {name: shapes.get(name, _usual_shape(spec)) for name, spec in specs.items()}


def _usual_shape(spec: TensorSpec) -> Shape:
    usual = [_BATCH if len(spec.sizes) > 3 else _SIZE, *[_SIZE] * len(spec.sizes)]
    return tuple(other if size is None else size for size, other in zip(spec.sizes, usual))


def _random(spec: TensorSpec, shape: Shape, generator: np.random.Generator) -> Any:
    dtype = spec.dtype
    if spec.is_scalar:
        return {"bool": True, "int": _SIZE, "float": 0.5}[dtype.kind]
    if dtype.is_float:
        return generator.standard_normal(shape).astype(dtype.numpy)
    # Wide integers are mostly indices, and only the smallest are sure to be in range.
    low, high = (dtype.lowest, dtype.highest) if dtype.bits <= 16 else (0, 1)
    return generator.integers(int(low), int(high), shape, dtype.numpy, endpoint=True)
