"""The kernels of suppression, regions and gradients, checked without a GPU."""

from dataclasses import replace

import pytest
from gradient_cases import gradient_case
from gradient_workloads import STEPS
from harness import checked_on_gpu
from sample_places import BOXES, MAP
from test_kernels import assemble, needs_cc
from test_region_gradients import POOLS, forward
from test_suppression import SUPPRESSION

import torchloom
from torchloom.frontend.pytorch.capture.export import capture

CASES = {
    **{f"nms {name}": SUPPRESSION[name] for name in ("any count", "few by class")},
    **{name: POOLS[name] for name in ("align", "any_size")},
    "regions": gradient_case(forward, MAP, BOXES, wrt=[0]),
}
test_on_a_device = checked_on_gpu(CASES)


def built(case):
    return case.case() if hasattr(case, "case") else case


@pytest.mark.parametrize("backend", ["grid", pytest.param("emulated", marks=needs_cc)])
@pytest.mark.parametrize("name", CASES)
def test_kernels(name, backend):
    replace(built(CASES[name]), backends=[backend]).check()


@pytest.mark.parametrize("name", [*CASES, *STEPS])
def test_ptxas_assembles_them_without_spills(name, tmp_path):
    if name in STEPS:
        function, inputs = STEPS[name]()
        case = gradient_case(function, *(x.detach() for x in inputs)).case()
    else:
        case = built(CASES[name])
    assemble(torchloom.lower(capture(case.function, case.inputs, case.dynamic), to="ptx"), tmp_path)
