"""Tensors of more than 2**31 elements: python test/endurance/huge_tensors.py. It needs 8 GB."""

import torch
import torch.nn.functional as F

import torchloom

ANY_SIZE = ({2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},)
# Each result depends on the rows of one part alone, so eager can check the last rows by themselves.
PROGRAMS = {
    "elementwise": lambda x: x + 1,
    "max pool": lambda x: F.max_pool2d(x, 2),
    "nearest": lambda x: F.interpolate(x, scale_factor=0.5),
    "bilinear": lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear"),
    "pad and flip": lambda x: F.pad(x, (1, 2), mode="constant").flip(3),
    "transposed": lambda x: x.mT.contiguous().mT,
    "row sums": lambda x: x.sum(3, keepdim=True),
}

x = torch.empty(1, 1, 48_000, 48_000, dtype=torch.uint8)
x.view(-1).view(torch.int64).random_()
assert x.numel() > 2**31
for name, function in PROGRAMS.items():
    for dynamic_shapes in (None, ANY_SIZE):
        result = torchloom.compile(function, (x,), dynamic_shapes=dynamic_shapes)(x)
        first, last = function(x[:, :, :64]), function(x[:, :, -64:])
        assert torch.equal(result[:, :, : first.shape[2]], first), name
        assert torch.equal(result[:, :, -last.shape[2] :], last), name
        print(name, "dynamic" if dynamic_shapes else "static", "is right", flush=True)
        del result

where = torch.tensor([0, 2**31 - 1, 2**31 + 5, x.numel() - 1])
assert torch.equal(torchloom.compile(torch.take, (x, where))(x, where), x.view(-1)[where])
print("gather is right")
