"""ONNX's own cases for each operator: a seeded few, or all with TORCHLOOM_ONNX_NODES=all."""

import os
import random
import re

import pytest
from onnx_harness import all_node_cases, check_node_case, node_cases, onnx, operator_of

import torchloom
from torchloom.passes.onnx import converts
from torchloom.shape_lib.dtypes import BY_ONNX

RUNS_ALL = os.environ.get("TORCHLOOM_ONNX_NODES") == "all"
# These inputs decide a rank, or which code there is.
MUST_BE_CONSTANT = {"axes", "axis", "steps", "training_mode", "ratio", "block_shape"}
REFUSED = {
    "Attention": r"more than 4 inputs|softcap|qk_matmul|softmax_precision|window_size|output 3",
    "BatchNormalization": "training_mode = 1",
    "Col2Im": "only images of 2 dimensions",
    "Dropout": "the result is random",
}
# ONNX's own cases for sequences all have one as an input or an output.
TESTED_IN_FULL_ELSEWHERE = ("pool", "regions", "resize", "sequences")
OPERATORS = sorted(
    name
    for name, converter in converts.items()
    if not converter.__module__.endswith(TESTED_IN_FULL_ELSEWHERE) and "." not in name
)


def has_our_types(case):
    values = (*case.model.graph.input, *case.model.graph.output)
    return all(x.type.tensor_type.elem_type in BY_ONNX for x in values)


def constant_inputs(case):
    graph = case.model.graph
    schema = onnx.defs.get_schema(operator_of(case), case.model.opset_import[0].version)
    names = {x for x, p in zip(graph.node[0].input, schema.inputs) if p.name in MUST_BE_CONSTANT}
    return [n for n, x in enumerate(graph.input) if x.name in names]


def passes(case, constants):
    """False if it is refused for a reason that the manual gives."""
    try:
        check_node_case(case, constants, backend="interpreter")
    except Exception as error:
        reasons = isinstance(error, torchloom.CompileError) and REFUSED.get(operator_of(case))
        if reasons and re.search(reasons, str(error)):
            return False
        error.add_note(f"in {case.name}, with the constant inputs {list(constants)}")
        raise
    return True


@pytest.mark.parametrize("operator", OPERATORS)
def test_operator(operator):
    cases = [c for c in node_cases().values() if operator_of(c) == operator and has_our_types(c)]
    random.Random(operator).shuffle(cases)
    # With all inputs constant, many operators are evaluated while converting.
    outcomes = (
        passes(case, constant_inputs(case)) and passes(case, range(len(case.model.graph.input)))
        for case in cases
    )
    assert any(list(outcomes) if RUNS_ALL else outcomes)


def has_only_our_operators(graph):
    nested = (a.g for node in graph.node for a in node.attribute if a.type == a.GRAPH)
    return all(x.op_type in converts for x in graph.node) and all(
        map(has_only_our_operators, nested)
    )


@pytest.mark.parametrize("operator", ["If", "Loop"])
def test_functions_that_expand_into_control_flow(operator):
    cases = [
        case
        for case in all_node_cases()
        if "_expanded" in case.name and operator in {x.op_type for x in case.model.graph.node}
        if not case.name.startswith("test_pack")  # It computes in uint32.
        if has_our_types(case) and has_only_our_operators(case.model.graph)
    ]
    cases.sort(key=lambda case: len(case.model.graph.node))
    assert cases
    for case in cases if RUNS_ALL else cases[:1]:
        assert passes(case, ())
