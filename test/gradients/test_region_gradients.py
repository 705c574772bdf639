import pytest
import torch
from gradient_cases import gradient_case
from harness import case, channels_last, checked, randn, with_holes
from sample_places import BOXES, MAP
from torch.export import Dim
from torchvision import ops

import torchloom

RAW = torch.ops.torchvision
ANY = Dim.DYNAMIC


def align(ratio=-1, aligned=False, scale=1.0):
    def backward(grad, x, boxes):
        return RAW._roi_align_backward(grad, boxes, scale, 3, 2, *x.shape, ratio, aligned)

    return backward


def pool(grad, x, boxes):
    _, argmax = RAW.roi_pool(x, boxes, 0.7, 3, 2)
    return RAW._roi_pool_backward(grad, boxes, argmax, 0.7, 3, 2, *x.shape)


def ps_align(ratio):
    def backward(grad, x, boxes):
        _, mapping = RAW.ps_roi_align(x, boxes, 0.7, 3, 2, ratio)
        return RAW._ps_roi_align_backward(grad, boxes, mapping, 0.7, 3, 2, ratio, *x.shape)

    return backward


def ps_pool(grad, x, boxes):
    _, mapping = RAW.ps_roi_pool(x, boxes, 1.0, 3, 2)
    return RAW._ps_roi_pool_backward(grad, boxes, mapping, 1.0, 3, 2, *x.shape)


def pools(grad, x, boxes):
    whole = [f(grad, x, boxes) for f in (align(scale=0.7), pool)]
    return whole + [f(grad[:, :3], x, boxes) for f in (ps_align(2), ps_pool)]


def inputs(x=MAP, boxes=BOXES, channels=None):
    return randn(len(boxes), channels or x.shape[1], 3, 2, dtype=x.dtype), x, boxes.to(x.dtype)


def with_infinities(function, x=MAP, channels=None):
    grad, *others = inputs(x, channels=channels)
    return case(function, grad, *others, also=[(with_holes(grad), *others)])


def in_float32(*tensors):
    return [y.to(tensors[0].dtype) for y in pools(*(x.float() for x in tensors))]


POOLS = {
    "align": with_infinities(align()),
    "align_by_ratio": with_infinities(align(2, True, 0.7)),
    "align_few_channels": with_infinities(align(aligned=True), MAP[:, :2].clone()),
    "align_few_samples": with_infinities(align(3, True), MAP[:, :3].clone()),
    "align_one_image": case(align(2), *inputs(MAP[:1, :5].clone(), BOXES[BOXES[:, 0] == 0])),
    "align_few_samples_any_size": case(
        align(2, scale=0.7),
        *inputs(MAP[:, :1].double()),
        dynamic=({0: ANY}, {0: ANY, 2: ANY, 3: ANY}, {0: ANY}),
        also=[inputs(randn(3, 1, 2, 21).double(), BOXES[:n]) for n in (0, 3)],
    ),
    "align_channels_last": case(align(1), channels_last(inputs()[0]), MAP, BOXES),
    "pool": with_infinities(pool),
    "ps_align": with_infinities(ps_align(-1), channels=3),
    "ps_pool": with_infinities(ps_pool, channels=3),
    "float64": case(pools, *inputs(MAP.double())),
    "bfloat16": case(pools, *inputs(MAP.bfloat16()), reference=in_float32),
    "no_boxes": case(pools, *inputs(boxes=BOXES[:0])),
    "any_size": case(
        pools,
        *inputs(),
        dynamic=({0: ANY}, {0: ANY, 2: ANY, 3: ANY}, {0: ANY}),
        also=[inputs(randn(3, 18, 2, 21), BOXES[:3]), inputs(boxes=BOXES[:0])],
    ),
}


def forward(x, boxes):
    return [
        ops.roi_align(x, boxes, (3, 2), 0.7),
        ops.roi_pool(x, boxes, (3, 2), 0.7),
        ops.ps_roi_align(x, boxes, (3, 2), 0.7, 2),
        ops.ps_roi_pool(x, boxes, (3, 2), 0.7),
    ]


test_pools = checked(POOLS)
test_through_autograd = checked({"all": gradient_case(forward, MAP, BOXES, wrt=[0])})


def test_gradcheck():
    """The boxes miss the last row and column, which `ps_roi_pool` reads only on its way back."""
    x, boxes = randn(2, 6, 7, 8, dtype=torch.float64).requires_grad_(), BOXES[[0, 3, 4]].double()
    program = torchloom.compile(lambda x: forward(x, boxes), (x,), gradients=True)
    assert torch.autograd.gradcheck(program, (x,), fast_mode=True)


def test_float16_sums_in_float32():
    grad, x = torch.ones(3000, 1, 3, 2).half(), torch.empty(1, 1, 3, 2).half()
    boxes = torch.tensor([[0, 0, 0, 2, 3]]).repeat(3000, 1).half()
    program = torchloom.compile(align(1, True), (grad, x, boxes))
    assert program(grad, x, boxes).unique().tolist() == [3000]


def test_indices_that_the_forward_op_cannot_have_given_are_refused():
    def backward(grad, argmax, mapping):
        return (
            RAW._roi_pool_backward(grad, BOXES, argmax, 1.0, 3, 2, 2, 3, 9, 12),
            RAW._ps_roi_pool_backward(grad, BOXES, mapping, 1.0, 3, 2, *MAP.shape),
        )

    grad, mapping = RAW.ps_roi_pool(MAP, BOXES, 1.0, 3, 2)
    program = torchloom.compile(backward, (grad, mapping.clone(), mapping))
    with pytest.raises(torchloom.InputError, match="an argmax is outside -1 to 107"):
        program(grad, mapping + 100, mapping)
    with pytest.raises(torchloom.InputError, match="channel_mapping must be what the forward"):
        program(grad, mapping, mapping.flip(1))
