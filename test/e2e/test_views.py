import torch
import torch.nn.functional as F
from harness import ANY_SIZE, case, channels_last, checked, integers, randn
from torch.nn.utils.rnn import pad_sequence

VIEWS = {
    "reshape": case(lambda x: x.reshape(4, -1, 5) + 1, randn(2, 10, 7)),
    "reshape_transposed": case(lambda x: x.mT.reshape(3, -1), randn(3, 20, 17)),
    "flatten": case(
        lambda x: x.flatten(1).unflatten(1, (5, -1)) * 2, channels_last(randn(2, 3, 4, 5))
    ),
    "squeeze": case(lambda x: x.squeeze().unsqueeze(-1).squeeze(0), randn(1, 4, 1, 9)),
    "to_planes": case(lambda x: x.permute(2, 0, 1).contiguous(), integers(9, 21, 3)),
    "to_pixels": case(lambda x: x.permute(1, 2, 0).contiguous(), integers(3, 9, 21)),
    "transpose": case(lambda x: x.t().contiguous(), randn(37, 41)),
    "slices": case(lambda x: (x[1:, ::2], x[:, -5:-1], x[:, 3::7], x[2], x[5:2]), randn(4, 50)),
    "narrow": case(lambda x: x.narrow(1, -7, 4), randn(4, 9)),
    "expand": case(lambda x: x.expand(2, -1, 11), randn(3, 1)),
    "scalar": case(lambda x: x.reshape(()) * 3, randn(1, 1)),
    "bools": case(lambda x: x.t().contiguous(), randn(9, 19) > 0),
}

JOINS = {
    "cat_rows": case(lambda x, y: torch.cat([x, y * 2, x]), randn(2, 9), randn(3, 9)),
    "cat_columns": case(lambda x, y: torch.cat([x + 1, y], -1) * 2, randn(2, 13), randn(2, 19)),
    "cat_nested": case(lambda x: torch.cat([torch.cat([x, -x], 1), x], 1), randn(2, 3, 9)),
    "cat_promotes": case(
        lambda x, y: torch.cat([x, torch.tensor([]), y]), integers(2, 3), randn(1, 3).double()
    ),
    "stack": case(lambda x: torch.stack([x, -x, x * x], -1), randn(4, 11)),
    "pad_sequence": case(
        lambda x, y: pad_sequence([x, y], padding_value=7), randn(5, 9), randn(2, 9)
    ),
    "pad_sequence_left": case(
        lambda x, y: pad_sequence([x, y], True, 0, "left"), randn(3), randn(20)
    ),
    "pad": case(lambda x: F.pad(x, (3, -2, 0, 1), value=1.5), randn(2, 4, 30)),
    "unfold": case(lambda x: F.unfold(x, 4, stride=4), randn(2, 3, 9, 22)),
    "unfold_padded": case(lambda x: F.unfold(x, (2, 3), (2, 1), 1, (1, 2)), randn(2, 7, 25)),
}


def at_any_size(function):
    others = [(randn(2, 3, *size),) for size in ((4, 4), (5, 33))]
    return case(function, randn(2, 3, 8, 12), dynamic=(ANY_SIZE,), also=others)


DYNAMIC = {
    "flatten": at_any_size(lambda x: x.flatten(2).mT.contiguous()),
    "crop": at_any_size(lambda x: x[..., 1:-1, 1:] + 1),
    "cat": at_any_size(lambda x: torch.cat([x, x * 2], 3)),
    "pad": at_any_size(lambda x: F.pad(x, (1, 2, 3, 0))),
    "unfold": at_any_size(lambda x: F.unfold(x, 2)),
    "narrow_from_data": case(
        lambda x, start: x.narrow(1, start.item(), 3),
        randn(2, 9),
        torch.tensor(2),
        also=[(randn(2, 9), torch.tensor(start)) for start in (6, -3, -9)],
    ),
}

test_views = checked(VIEWS)
test_joins = checked(JOINS)
test_dynamic = checked(DYNAMIC)
