"""The passes by name, and the pipelines from each level to the next."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from torchloom.lowering.expand import expand_loom_ops
from torchloom.lowering.loops.bufferize import convert_linalg_to_loops
from torchloom.lowering.portable import make_portable
from torchloom.lowering.torch_to_linalg import convert_torch_to_linalg
from torchloom.passes.canonicalize import canonicalize
from torchloom.passes.common_subexpressions import eliminate_common_subexpressions
from torchloom.passes.contract import check_contract
from torchloom.passes.dead_code import eliminate_dead_code
from torchloom.passes.decompose import decompose
from torchloom.passes.fold_batch_norm import fold_batch_norm
from torchloom.passes.fold_constants import fold_constants
from torchloom.passes.fuse import fuse
from torchloom.passes.generate_code import check_code_generation
from torchloom.passes.idioms import rewrite_idioms
from torchloom.passes.inline import inline_calls
from torchloom.passes.keep_order import keep_order_before_rounding, mark_ops_before_rounding
from torchloom.passes.nest_concats import nest_concats
from torchloom.passes.onnx.convert import convert_onnx_to_torch
from torchloom.passes.plan_memory import plan_memory
from torchloom.passes.refine_shapes import refine_shapes
from torchloom.passes.split_separable import split_separable
from torchloom.passes.symbolic_shapes import check_symbolic_shapes
from torchloom.passes.winograd import prepare_winograd

GENERATE_CODE = "loom-generate-code"

PASSES: dict[str, Callable[[ModuleOp], None]] = {
    "convert-torch-onnx-to-torch": convert_onnx_to_torch,
    "inline": inline_calls,
    "torch-rewrite-idioms": rewrite_idioms,
    "torch-refine-shapes": refine_shapes,
    "torch-decompose-complex-ops": decompose,
    "torch-check-symbolic-shapes": check_symbolic_shapes,
    "torch-verify-backend-contract": check_contract,
    "canonicalize": canonicalize,
    "torch-fold-batch-norm": fold_batch_norm,
    "torch-keep-order": mark_ops_before_rounding,
    "convert-torch-to-loom": convert_torch_to_linalg,
    "loom-expand": expand_loom_ops,
    "linalg-make-portable": make_portable,
    "loom-fold-constants": fold_constants,
    "loom-keep-order": keep_order_before_rounding,
    "loom-winograd": prepare_winograd,
    "loom-split-separable": split_separable,
    "loom-nest-concats": nest_concats,
    "loom-fuse": fuse,
    "convert-linalg-to-loops": convert_linalg_to_loops,
    "loom-plan-memory": plan_memory,
    GENERATE_CODE: check_code_generation,
    "cse": eliminate_common_subexpressions,
    "dce": eliminate_dead_code,
}


class Pipeline(NamedTuple):
    summary: str
    steps: Sequence[str]


TO_TORCH = "torch-shape-refinement-pipeline"
TO_CONTRACT = "torch-lower-to-backend-contract"
TO_LOOM = "torch-backend-to-loom-pipeline"
TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline"
TO_UPSTREAM = "loom-to-upstream-pipeline"
TO_LOOPS = "loom-to-loops-pipeline"

PIPELINES = {
    TO_TORCH: Pipeline(
        "Inlines calls, infers ranks, sizes and dtypes, and updates function types.",
        ["inline", "convert-torch-onnx-to-torch", "torch-rewrite-idioms", "torch-refine-shapes"],
    ),
    TO_CONTRACT: Pipeline(
        "Brings a torch program into the form that the lowerings expect, or says why not.",
        [
            TO_TORCH,
            "torch-decompose-complex-ops",
            "torch-check-symbolic-shapes",
            "dce",
            "torch-verify-backend-contract",
        ],
    ),
    "convert-torch-to-linalg": Pipeline(
        "Lowers torch ops to upstream linalg on tensors.",
        [
            *("torch-rewrite-idioms", "torch-decompose-complex-ops", "torch-check-symbolic-shapes"),
            *("convert-torch-to-loom", TO_UPSTREAM),
        ],
    ),
    TO_LOOM: Pipeline(
        "From any torch program to linalg with loom ops, with constants folded.",
        [
            TO_CONTRACT,
            *("canonicalize", "cse", "torch-fold-batch-norm", "dce", "torch-keep-order"),
            *("convert-torch-to-loom", "dce", "loom-fold-constants", "dce", "loom-keep-order"),
        ],
    ),
    TO_LINALG: Pipeline(
        "From any torch program to upstream linalg on tensors.", [TO_LOOM, TO_UPSTREAM]
    ),
    TO_UPSTREAM: Pipeline(
        "From linalg with loom ops to upstream linalg, as other compilers take it.",
        ["loom-expand", "dce", "linalg-make-portable", "dce"],
    ),
    TO_LOOPS: Pipeline(
        "From linalg, with or without loom ops, to the loops that the back ends run.",
        [
            "loom-winograd",
            "loom-split-separable",
            "loom-nest-concats",
            "loom-fuse",
            "convert-linalg-to-loops",
            "dce",
            "loom-plan-memory",
        ],
    ),
}


def passes_of(*names: str) -> Iterator[str]:
    for name in names:
        yield from passes_of(*PIPELINES[name].steps) if name in PIPELINES else [name]


def run(module: ModuleOp, *names: str) -> None:
    for name in passes_of(*names):
        PASSES[name](module)
