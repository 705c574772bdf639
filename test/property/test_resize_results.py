import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from trials import FLOATS, Call, lists, seeded, sizes, trials

SCALES = st.sampled_from([2.0, 0.5, 1.0, 3.0, 0.25, 1.05, 2.05, 0.29, 1 / 3]) | st.floats(0.1, 4)
MODES = {
    "nearest": [(mode, rank) for rank in (2, 1, 3) for mode in ("nearest", "nearest-exact")],
    "filtered": [("bilinear", 2), ("bicubic", 2), ("linear", 1), ("trilinear", 3)],
    "antialiased": [("bilinear", 2), ("bicubic", 2), ("lanczos", 2)],
}
if not hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"):
    MODES["antialiased"].pop()


@st.composite
def resizes(draw, family):
    mode, rank = draw(st.sampled_from(MODES[family]))
    options = {"mode": mode, "antialias": family == "antialiased"}
    if family != "nearest" and mode != "lanczos":
        options["align_corners"] = draw(st.booleans())
    if draw(st.booleans()):
        options["size"] = draw(sizes(rank))
    else:
        options["scale_factor"] = draw(lists(SCALES, rank))
        options["recompute_scale_factor"] = draw(st.booleans())
    dtypes = FLOATS + [torch.uint8] * 2 * (family == "nearest" or rank == 2)
    return draw(trials(Call("interpolate", options, family == "nearest"), rank, dtypes))


@pytest.mark.parametrize("family", MODES)
@seeded(4, shrink=False)
@given(data=st.data())
def test_resize_equals_eager(family, data):
    data.draw(resizes(family)).check()
