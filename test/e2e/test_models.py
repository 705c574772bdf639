import copy
import re

import pytest
import torch
import workloads
from harness import assert_same, case, checked, randn
from torch import nn
from torch.export import Dim
from xdsl.dialects import memref

import torchloom
from torchloom.compiler import build_program
from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.functions import entry_function
from torchloom.driver import pipelines
from torchloom.driver.compilation import import_entry


def lived_in(model):
    """Fresh batch norms have mean 0 and variance 1, which would hide a wrong fold."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1), layer.running_var.uniform_(0.5, 1.5)
            layer.weight.data.uniform_(0.5, 1.5), layer.bias.data.normal_(0, 0.1)
    return model.eval()


def arena_and_peak(module):
    """The arena's size, and the most bytes in it that are alive during any one kernel."""
    ops = list(entry_function(module).body.ops)
    alive, position = [0] * len(ops), {op: n for n, op in enumerate(ops)}
    views = [op for op in ops if isinstance(op, memref.ViewOp)]
    for view in views:
        uses = [position[use.operation] for use in view.result.uses]
        for n in range(min(uses), max(uses) + 1):
            alive[n] += view.result.type.element_count() * dtype_of(view.result.type).size
    [arena] = {view.source for view in views}
    return arena.type.element_count(), max(alive)


@pytest.mark.parametrize("name", workloads.MODELS)
@torch.no_grad()
def test_model_equals_eager_in_a_tight_arena(name):
    torch.manual_seed(0)
    model, inputs = workloads.MODELS[name]()
    module, calling = import_entry(lived_in(model), inputs, None)
    pipelines.run(module, pipelines.TO_LOOM, pipelines.TO_LOOPS)
    assert_same(build_program(module, calling, "native")(*inputs), model(*inputs), tolerance=1e-4)
    arena, peak = arena_and_peak(module)
    assert peak <= arena <= 1.3 * peak


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["diffusion_down", "diffusion_up"])
@torch.no_grad()
def test_diffusion_block_at_any_batch(name, dtype):
    torch.manual_seed(0)
    model, (x, step) = workloads.MODELS[name]()
    model, batch = model.to(dtype), {0: Dim("batch")}

    def inputs(count):
        return randn(count, x.shape[1], 12, 16, dtype=dtype), randn(
            count, step.shape[1], dtype=dtype
        )

    program = torchloom.compile(model, inputs(2), dynamic_shapes=(batch, batch))
    for count in (1, 3):
        assert_same(program(*inputs(count)), model(*inputs(count)))


def small(model, *shapes):
    return case(lived_in(model), *(randn(*shape) for shape in shapes))


class Residual(nn.Module):
    """The convolution has a second reader, so its batch norm must not be folded into it."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, x):
        y = self.conv(x)
        return {"sum": self.norm(y) + y, "plain": y, "nothing": None}


def shared_weights():
    conv = nn.Conv2d(3, 3, 1)
    return nn.Sequential(conv, nn.BatchNorm2d(3), conv, nn.BatchNorm2d(3), copy.deepcopy(conv))


with torch.random.fork_rng():
    torch.manual_seed(0)
    SMALL = {
        "pool_used_twice": small(
            workloads.DiffusionBlock(32, 8, 64, nn.AvgPool2d(2)), (1, 32, 6, 8), (1, 8)
        ),
        "repeated_concatenation": small(workloads.DenseBlock(4, 3), (1, 4, 5, 6)),
        "convolution_read_twice": small(Residual(), (2, 3, 5, 6)),
        "weights_used_twice": small(shared_weights(), (2, 3, 5, 6)),
    }

test_small = checked(SMALL)


def kernels_of_a_call(model, x):
    main = torchloom.lower(model, (x,), to="loops").split("func.func")[1]
    return re.findall(r"func.call @(\w+)", main)


def test_equal_layers_share_a_kernel():
    def kernels(depth):
        model = nn.Sequential(*(workloads.conv_bn_silu(8, 8, 3) for _ in range(depth))).eval()
        names = kernels_of_a_call(model, randn(1, 8, 6, 6))
        return len(set(names)), len(names)

    assert (kernels(4), kernels(9)) == ((3, 4), (3, 9))


def test_a_dense_block_copies_only_its_input():
    names = kernels_of_a_call(workloads.DenseBlock(4, 3), randn(1, 4, 5, 6))
    assert sum(name.startswith("pointwise") for name in names) == 1
