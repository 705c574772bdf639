"""The passes by name, and the pipelines from each level to the next."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination

from torchloom.dialects.context import LoomContext
from torchloom.driver.pass_options import create_pass
from torchloom.lowering.expand import ExpandLoomOps
from torchloom.lowering.portable import MakePortable
from torchloom.lowering.torch_to_linalg import ConvertTorchToLinalg
from torchloom.passes.assign_layouts import AssignLayouts
from torchloom.passes.byte_tables import TabulateBytes
from torchloom.passes.canonicalize import Canonicalize
from torchloom.passes.contract import CheckContract
from torchloom.passes.dead_code import EliminateDeadCode
from torchloom.passes.decompose import Decompose
from torchloom.passes.emit_loops import EmitLoops
from torchloom.passes.expand_unscheduled import ExpandUnscheduled
from torchloom.passes.fold_batch_norm import FoldBatchNorm
from torchloom.passes.fold_constants import FoldConstants, FoldSmallConstants
from torchloom.passes.fuse import Fuse
from torchloom.passes.generate_code import GenerateCode
from torchloom.passes.idioms import RewriteIdioms
from torchloom.passes.inline import InlineCalls
from torchloom.passes.keep_order import KeepOrderBeforeRounding, MarkOpsBeforeRounding
from torchloom.passes.merge_sorts import MergeSorts
from torchloom.passes.nest_concats import NestConcats
from torchloom.passes.onnx.convert import ConvertOnnxToTorch
from torchloom.passes.order_scatters import OrderScatters
from torchloom.passes.pack_weights import PackWeights
from torchloom.passes.plan_kernels import PlanKernels
from torchloom.passes.plan_memory import PlanMemory
from torchloom.passes.prepare_weights import PrepareWeights
from torchloom.passes.quantized.choose_signs import ChooseSigns
from torchloom.passes.quantized.keep_integers import KeepIntegers
from torchloom.passes.quantized.requantize import Requantize
from torchloom.passes.quantized_types import RemoveQuantizedTypes
from torchloom.passes.rank_one import SplitRankOne
from torchloom.passes.refine_shapes import RefineShapes
from torchloom.passes.reroll import Reroll
from torchloom.passes.split_separable import SplitSeparable
from torchloom.passes.suppress_in_rounds import SuppressInRounds
from torchloom.passes.symbolic_shapes import CheckSymbolicShapes
from torchloom.passes.transpose_taps import TransposeTaps
from torchloom.passes.winograd import PrepareWinograd

GENERATE_CODE = GenerateCode.name

PASSES: dict[str, type[ModulePass]] = {
    kind.name: kind
    for kind in (
        ConvertOnnxToTorch,
        InlineCalls,
        RemoveQuantizedTypes,
        RewriteIdioms,
        RefineShapes,
        Decompose,
        CheckSymbolicShapes,
        CheckContract,
        Canonicalize,
        Reroll,
        KeepIntegers,
        Requantize,
        ChooseSigns,
        FoldBatchNorm,
        MarkOpsBeforeRounding,
        ConvertTorchToLinalg,
        ExpandLoomOps,
        ExpandUnscheduled,
        MakePortable,
        FoldConstants,
        FoldSmallConstants,
        KeepOrderBeforeRounding,
        TabulateBytes,
        SplitRankOne,
        OrderScatters,
        MergeSorts,
        SuppressInRounds,
        PackWeights,
        PrepareWinograd,
        PrepareWeights,
        SplitSeparable,
        TransposeTaps,
        NestConcats,
        Fuse,
        AssignLayouts,
        PlanKernels,
        EmitLoops,
        PlanMemory,
        GenerateCode,
        CommonSubexpressionElimination,
        EliminateDeadCode,
    )
}


class Pipeline(NamedTuple):
    summary: str
    steps: Sequence[str]  # Pipelines and passes. A pass may have options: `name{x=1 y=2}`.


TO_TORCH = "torch-shape-refinement-pipeline"
TO_CONTRACT = "torch-lower-to-backend-contract"
TO_LOOM = "torch-backend-to-loom-pipeline"
TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline"
TO_UPSTREAM = "loom-to-upstream-pipeline"
TO_KERNELS = "loom-to-kernels-pipeline"
TO_PLANS = "loom-to-plans-pipeline"
TO_LOOPS = "loom-to-loops-pipeline"
AFTER_PLANS = ("loom-emit-loops", "dce", "loom-plan-memory")

PIPELINES = {
    TO_TORCH: Pipeline(
        "Inlines calls, infers ranks, sizes and dtypes, and updates function types.",
        [
            *("inline", "torch-remove-quantized-types", "convert-torch-onnx-to-torch"),
            *("torch-rewrite-idioms", "torch-refine-shapes"),
        ],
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
            "torch-remove-quantized-types",
            *("torch-rewrite-idioms", "torch-decompose-complex-ops", "torch-check-symbolic-shapes"),
            *("convert-torch-to-loom", TO_UPSTREAM),
        ],
    ),
    TO_LOOM: Pipeline(
        "From any torch program to linalg with loom ops, with small constants folded.",
        [
            TO_CONTRACT,
            *("canonicalize", "cse", "torch-reroll-loops"),
            *("torch-keep-integers", "torch-requantize", "torch-choose-signs"),
            *("torch-fold-batch-norm", "dce", "torch-keep-order"),
            *("convert-torch-to-loom", "dce", "loom-fold-small-constants", "dce"),
            "loom-keep-order",
        ],
    ),
    TO_LINALG: Pipeline(
        "From any torch program to upstream linalg on tensors.",
        [TO_LOOM, "loom-fold-constants", TO_UPSTREAM],
    ),
    TO_UPSTREAM: Pipeline(
        "From linalg with loom ops to upstream linalg, as other compilers take it.",
        ["loom-expand", "dce", "linalg-make-portable", "dce"],
    ),
    TO_KERNELS: Pipeline(
        "From linalg, with or without loom ops, to fused kernels that have layouts.",
        [
            *("loom-expand-unscheduled", "loom-tabulate-bytes", "loom-split-rank-one"),
            *("loom-order-scatters", "loom-merge-sorts", "loom-suppress-in-rounds", "dce"),
            *("loom-pack-weights", "loom-winograd", "loom-prepare-weights"),
            *("loom-split-separable", "loom-transpose-taps"),
            *("loom-nest-concats", "loom-fuse", "loom-assign-layouts"),
        ],
    ),
    TO_PLANS: Pipeline(
        "From linalg, with or without loom ops, to kernels that each have a plan.",
        [TO_KERNELS, "loom-plan-kernels"],
    ),
    "convert-linalg-to-loops": Pipeline(
        "From linalg to loops, without fusing: each op that is in no kernel becomes one.",
        [
            *(
                "loom-expand-unscheduled",
                "loom-order-scatters",
                "loom-merge-sorts",
                "loom-suppress-in-rounds",
                "loom-pack-weights",
                "loom-prepare-weights",
            ),
            *("loom-assign-layouts", "loom-plan-kernels", "loom-emit-loops"),
        ],
    ),
    TO_LOOPS: Pipeline(
        "From linalg, with or without loom ops, to the loops that the back ends run.",
        [TO_PLANS, *AFTER_PLANS],
    ),
}


def passes_of(*names: str) -> Iterator[str]:
    for name in names:
        yield from passes_of(*PIPELINES[name].steps) if name in PIPELINES else [name]


def run(module: ModuleOp, *steps: str) -> None:
    for step in passes_of(*steps):
        create_pass(step, PASSES).apply(LoomContext(), module)
