"""Einstein summation, as one matrix product for each operand after the first."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchloom.dialects.shorthands import Ops
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.meta import TensorMeta, require, same_size
from torchloom.shape_lib.operands import broadcast
from torchloom.shape_lib.symbolic import Dim, product

Label = str | int
"""A letter, or an axis under the ellipsis, counted from the end."""

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Operand(NamedTuple):
    tensor: Any
    labels: list[Label]


@decomposes("einsum", gpu_lacks=True)
def einsum(ops: Ops, equation: str, tensors: Sequence[TensorMeta], path: object) -> Any:
    inputs, output = _parse(equation, [x.rank for x in tensors])
    operands = [_without_repeats(ops, _Operand(*pair)) for pair in zip(tensors, inputs)]
    sizes: dict[Label, Dim] = {}
    for x, labels in operands:
        for label, size in zip(labels, x.dims):
            both = (TensorMeta((n,), None) for n in (sizes.get(label, size), size))
            [sizes[label]] = TensorMeta(broadcast(*both), None).dims
    result, *others = (
        _Operand(ops("expand", x, [sizes[label] for label in labels], False), labels)
        for x, labels in operands
    )
    for n, operand in enumerate(others, 2):
        needed = [*output, *(label for labels in inputs[n:] for label in labels)]
        result = _contract(ops, result, operand, needed, sizes)
    return _arranged(ops, _summed(ops, result, output), output)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(len(terms) == len(ranks), f"'{equation}' does not have {len(ranks)} operands")
    inputs = [
        _labels(term, rank - len(term.replace("...", ""))) for term, rank in zip(terms, ranks)
    ]
    require(list(map(len, inputs)) == list(ranks), f"'{equation}' does not fit ranks {list(ranks)}")
    used = [label for labels in inputs for label in labels]
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if used.count(c) == 1))
    output = _labels(right, len({label for label in used if isinstance(label, int)}))
    is_valid = len(set(output) & set(used)) == len(output)
    require(is_valid, f"the output of '{equation}' must name letters of its inputs, each once")
    return inputs, output


def _labels(term: str, unnamed: int) -> list[Label]:
    parts = _TERM.fullmatch(term)
    require(parts is not None, f"'{term}' must be letters and at most one ellipsis")
    assert parts is not None
    return [*parts[1], *(range(-unnamed, 0) if parts[2] else ()), *parts[3]]


def _without_repeats(ops: Ops, operand: _Operand) -> _Operand:
    x, labels = operand
    for label in operand.labels:
        if len(axes := [n for n, other in enumerate(labels) if other == label][:2]) == 2:
            first, second = (x.dims[axis] for axis in axes)
            same_size(first, second, f"'{label}' is repeated with sizes {first} and {second}")
            x = ops("diagonal", x, 0, *axes)
            labels = [*(other for n, other in enumerate(labels) if n not in axes), label]
    return _Operand(x, labels)


def _summed(ops: Ops, operand: _Operand, kept: Sequence[Label]) -> _Operand:
    x, labels = operand
    if axes := [n for n, label in enumerate(labels) if label not in kept]:
        x = ops("sum.dim_IntList", x, axes, False, None)
    return _Operand(x, [label for label in labels if label in kept])


def _arranged(ops: Ops, operand: _Operand, order: Sequence[Label]) -> Any:
    return ops("permute", operand.tensor, [operand.labels.index(label) for label in order])


def _contract(
    ops: Ops, a: _Operand, b: _Operand, needed: Sequence[Label], sizes: dict[Label, Dim]
) -> _Operand:
    a, b = _summed(ops, a, [*needed, *b.labels]), _summed(ops, b, [*needed, *a.labels])
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows, columns = ([n for n in x.labels if n not in batch + inner] for x in (a, b))

    def matrices(x: _Operand, *sides: list[Label]) -> Any:
        groups = [*([label] for label in batch), *sides]
        shape = [product([sizes[label] for label in group]) for group in groups]
        return ops("reshape", _arranged(ops, x, [n for group in groups for n in group]), shape)

    factors = matrices(a, rows, inner), matrices(b, inner, columns)
    result, labels = ops("matmul" if inner else "mul.Tensor", *factors), batch + rows + columns
    return _Operand(ops("reshape", result, [sizes[label] for label in labels]), labels)
