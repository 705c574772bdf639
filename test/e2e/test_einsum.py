from functools import partial

import pytest
import torch
from harness import ANY_SIZE, case, checked, integers, randn

from torchloom.passes.inference import infer
from torchloom.shape_lib.dtypes import FLOAT32
from torchloom.shape_lib.meta import ShapeError, TensorMeta


def einsum(equation, *shapes, **options):
    inputs = (randn(*shape, seed=n) for n, shape in enumerate(shapes))
    return case(partial(torch.einsum, equation), *inputs, **options)


EQUATIONS = {
    "attention": einsum("bhqd, bhkd -> bhqk", (2, 3, 5, 8), (2, 3, 7, 8)),
    "relative_positions": einsum("bhwc,wkc->bhwk", (2, 3, 4, 9), (4, 5, 9)),
    "unpatchify": einsum("nhwpqc->nchpwq", (1, 3, 3, 2, 2, 4)),
    "outer": einsum("i,j->ji", (5,), (9,)),
    "implicit_output": einsum("ja,jB", (3, 4), (3, 5)),
    "diagonals": einsum("iiji,jj->j", (3, 3, 4, 3), (4, 4)),
    "three": einsum("bn,anm,bm->ba", (2, 5), (3, 5, 4), (2, 4)),
    "summed_alone": einsum("ij,kl,->l", (2, 3), (4, 5), ()),
    "ellipsis": einsum("...ij,j...k", (2, 1, 3, 4), (4, 5, 6)),
    "ellipsis_summed": einsum("i...->i", (2, 3, 4)),
    "broadcast_inner": einsum("ij,jk->ik", (3, 1), (4, 5)),
    "promotes": case(partial(torch.einsum, "i,i->i"), integers(9), randn(9)),
    "any_size": case(
        lambda x: torch.einsum("bchw,bdhw->bcd", x, x),
        randn(2, 3, 4, 5),
        dynamic=(ANY_SIZE,),
        also=[(randn(2, 3, 1, 19),)],
    ),
}

test_equations = checked(EQUATIONS)


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,jk", "does not have 1 operands"),
        ("ijk", "does not fit ranks"),
        ("i?", "must be letters"),
        ("ij->k", "must name letters of its inputs"),
        ("ij->ii", "each once"),
        ("ii", "repeated with sizes 2 and 3"),
    ],
)
def test_bad_equations(equation, message):
    with pytest.raises(ShapeError, match=message):
        infer("einsum", equation, [TensorMeta((2, 3), FLOAT32)], None)
