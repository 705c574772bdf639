"""ONNX's own cases for resizes and pools: a seeded few, or all with TORCHLOOM_ONNX_NODES=all."""

import os
from random import Random

import pytest
from onnx_harness import check_node_case, node_cases, operator_of

RUNS_ALL = os.environ.get("TORCHLOOM_ONNX_NODES") == "all"
# In onnx 1.24. Later releases add cases.
WINDOWED = {"Resize": 39, "Upsample": 1, "GridSample": 18, "AffineGrid": 4, "MaxUnpool": 4}
WINDOWED |= {"AveragePool": 24, "MaxPool": 19, "LpPool": 8}
GLOBAL = {"GlobalAveragePool": 2, "GlobalMaxPool": 3, "GlobalLpPool": 3}
GIVEN_TO_FOUR_DIGITS = "test_averagepool_2d_ceil_last_window_starts_on_pad"


def cases_of(operator):
    return [case for case in node_cases().values() if operator_of(case) == operator]


def test_no_case_is_missing():
    assert sum(WINDOWED.values()) == 117
    for operator, count in (WINDOWED | GLOBAL).items():
        assert len(cases_of(operator)) >= count, operator


@pytest.mark.parametrize("backend", ["native", "interpreter"])
@pytest.mark.parametrize("operator", WINDOWED | GLOBAL)
def test_operator(operator, backend):
    cases = cases_of(operator)
    for case in cases if RUNS_ALL else Random(backend).sample(cases, len(cases) // 12 or 1):
        print(case.name)
        tolerance = 2e-4 if case.name == GIVEN_TO_FOUR_DIGITS else 1e-5
        others = range(1, len(case.model.graph.input))
        check_node_case(case, others, tolerance, backend)
        if others and (RUNS_ALL or backend == "interpreter"):
            check_node_case(case, (), tolerance, backend)
