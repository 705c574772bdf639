"""Writes `ops.md`, the table of supported ops, from the code: python docs/generate_ops.py"""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

import torch

from torchloom.dialects.schemas import SCHEMAS
from torchloom.frontend.pytorch.importer.complex_ops import COMPLEX_OPS
from torchloom.frontend.pytorch.operators import is_importable, is_random, op_name_of
from torchloom.passes.decompositions import OPS

PAGE = Path(__file__).with_name("ops.md")
ATEN = {name: schema for name, schema in SCHEMAS.items() if not schema.is_own}

TEMPLATE = """\
# Supported ops

`python docs/generate_ops.py` generates this page from the code, and a test keeps it current.

torchloom takes {count} ATen overloads whole. A *lowered* op has a shape rule and a lowering of its
own (those on sizes and numbers need only the rule). A *decomposed* op is rewritten into others.
Overloads are in brackets, unless there is only the default one.

| Family | Lowered | Decomposed |
|---|---|---|
{families}

## Complex numbers

A complex tensor can be an intermediate or a weight. Import splits it into two real tensors, for
these ops and what PyTorch decomposes into them, such as the transforms of `torch.fft`:
{complex}.

## Other ops

When a model has an op that is not listed, PyTorch's decomposition table rewrites it at import.
That traces the model a second time, and may fix a dynamic size. So does an in-place op whose old
value is still visible, such as a write through a view. Eager computes what is left, if its operands
are all constants. One `CompileError` lists the rest.

## Core ATen

Of the {core} overloads that PyTorch {version} tags as Core ATen, torchloom takes {taken} itself.
PyTorch's table has entries for {tabled}.
The rest have no direct support and no entry:

| Reason | Ops |
|---|---|
{gaps}
"""

REASONS = {
    "A backward op that is left to PyTorch": lambda op: "_backward" in op.name(),
    "Random: the result could not equal eager's": is_random,
    "Writes to an argument: import replaces it by a functional op": lambda op: (
        op._schema.is_mutable
    ),
    "Asks about storage, which a tensor here does not have": lambda op: (
        op is torch.ops.aten.sym_storage_offset.default
    ),
}


def split_overload(name: str) -> tuple[str, str]:
    """`prim.min.int` as ("prim.min", "int")."""
    parts = name.split(".")
    length = 2 if parts[0] in ("prim", "prims", "quantized_decomposed", "torchvision") else 1
    return ".".join(parts[:length]), ".".join(parts[length:])


def listed(names: Iterable[str]) -> str:
    """`add.Scalar` and `add.Tensor` as "`add` (Scalar, Tensor)"."""
    parts = sorted(map(split_overload, names))
    entries = []
    for name, group in groupby(parts, key=lambda part: part[0]):
        overloads = ", ".join(overload or "default" for _, overload in group)
        entries.append(f"`{name}`" + f" ({overloads})" * (overloads != "default"))
    return ", ".join(entries)


def family_rows() -> Iterable[str]:
    for family in sorted({schema.family for schema in ATEN.values()}):
        names = {name for name, schema in ATEN.items() if schema.family == family}
        decomposed = {name for name in names if OPS[name].decomposition}
        yield f"| {family} | {listed(names - decomposed)} | {listed(decomposed)} |"


def core_ops() -> list[torch._ops.OpOverload]:
    names = (n for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::"))
    parts = (name.removeprefix("aten::").partition(".") for name in names)
    ops = (getattr(getattr(torch.ops.aten, name), tail or "default") for name, _, tail in parts)
    return [op for op in ops if torch.Tag.core in op.tags]


def gap_rows(missing: set[torch._ops.OpOverload]) -> Iterable[str]:
    for reason, applies in REASONS.items():
        if found := set(filter(applies, missing)):
            missing = missing - found
            yield f"| {reason} | {listed(map(op_name_of, found))} |"
    if missing:
        raise NotImplementedError(f"Core ATen has ops that torchloom lacks: {missing}")


def page() -> str:
    core = core_ops()
    others = {op for op in core if not is_importable(op) and op_name_of(op) not in COMPLEX_OPS}
    tabled = others & torch.export.default_decompositions().materialize().keys()
    return TEMPLATE.format(
        count=len(ATEN),
        families="\n".join(family_rows()),
        complex=listed(COMPLEX_OPS),
        version=".".join(torch.__version__.split(".")[:2]),
        core=len(core),
        taken=len(core) - len(others),
        tabled=listed(map(op_name_of, tabled)),
        gaps="\n".join(gap_rows(others - tabled)),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
