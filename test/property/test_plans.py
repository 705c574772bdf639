"""Any valid plan gives eager's answer.

Each program is planned, its plans are replaced by random ones, and it is compiled from that text.
The interpreter checks every access. `TORCHLOOM_EXAMPLES=20` tries twenty times as many plans.
"""

import os
import random
from dataclasses import fields, replace

import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, assert_same, channels_last, integers, randn, with_holes

import torchloom
from torchloom.base.collector import collector_paused
from torchloom.compiler import build_program
from torchloom.dialects import plans
from torchloom.dialects.functions import entry_function
from torchloom.dialects.plans import PLAN, Even, PlanAttr, plans_of
from torchloom.dialects.targets import set_target
from torchloom.driver import pipelines
from torchloom.driver.compilation import import_entry, parse_source, source_of
from torchloom.lowering.backends import backend_of
from torchloom.lowering.loops.placement import Placement
from torchloom.lowering.loops.schedule import schedules_of

TRIALS = 2 * int(os.environ.get("TORCHLOOM_EXAMPLES", 1))
ATTEMPTS = 300
IMAGE, DEEP, PHOTO = randn(2, 3, 37, 45), randn(1, 24, 17, 21), integers(1, 3, 37, 45)
WEIGHT, EVEN = randn(28, 24, 3, 3), randn(2, 3, 36, 44)
BLUR = torch.outer(randn(5), randn(5, seed=1)).expand(3, 1, 5, 5)


def resize(size, mode="bilinear", **options):
    return lambda x: F.interpolate(x, size, mode=mode, **options)


def warp_gradient(x):
    grid = x[:, :2].permute(0, 2, 3, 1)
    return torch.ops.aten.grid_sampler_2d_backward(x, x, grid, 0, 0, False, [True, False])[0]


# The function and its inputs. With several, the height and the width are dynamic.
PROGRAMS = {
    "padded_pool": (lambda x: F.avg_pool2d(x.exp(), 3, 2, 1), IMAGE),
    "interleaved_pool": (lambda x: F.max_pool2d(x, 3, 1, 1), channels_last(with_holes(IMAGE))),
    "pool_with_indices": (lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), IMAGE),
    "wide_window": (lambda x: F.avg_pool2d(x, (2, 7), (1, 3), (0, 3), True), IMAGE),
    "dilated_pool": (lambda x: F.max_pool2d(x, 3, 4, 0, 3, True), IMAGE, randn(2, 3, 7, 8)),
    "pool_of_volumes": (lambda x: F.adaptive_avg_pool3d(x, (2, 9, 20)), IMAGE),
    "pool_any_size": (lambda x: F.max_pool2d(x, 3, 2, 1), IMAGE, randn(2, 3, 3, 5)),
    "bicubic": (resize((41, 50), "bicubic"), with_holes(IMAGE)),
    "enlarged": (resize((20, 190)), IMAGE),
    "cropped": (lambda x: resize((30, 33), antialias=True)(x)[..., 3:, 2:-5] + 1, IMAGE),
    "reduced_channels": (lambda x: resize((40, 50))(x).amax(1), IMAGE),
    "bytes": (resize((17, 29), antialias=True), PHOTO),
    "interleaved_bytes": (resize((50, 19), "bicubic"), channels_last(PHOTO)),
    "bytes_any_size": (resize((20, 40)), *map(channels_last, (PHOTO, integers(1, 3, 90, 170)))),
    "blur": (lambda x: F.conv2d(x, BLUR, padding=2, groups=3), channels_last(IMAGE)),
    "padded_channels": (lambda x: F.pad(x - x.mean(1, True), (3, 2, 1, 1)), channels_last(IMAGE)),
    "nearest": (resize((50, 61), "nearest"), IMAGE),
    "resize_any_size": (resize((35, 40)), IMAGE, randn(2, 3, 80, 9), randn(2, 3, 2, 40)),
    "elementwise": (lambda x: x[..., 1:] * x[..., :1] + 1, IMAGE),
    "transposed": (lambda x: (x + 1).mT.contiguous(), IMAGE),
    "softmax_any_size": (lambda x: x.softmax(-1), IMAGE, randn(2, 3, 2, 3), randn(2, 3, 2, 300)),
    "sum_of_columns": (lambda x: x.sum(2), IMAGE),
    "scatter": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), EVEN),
    "spread": (warp_gradient, DEEP),
    "spread_any_size": (warp_gradient, *map(channels_last, (DEEP, randn(1, 24, 2, 3)))),
    "strided_convolution": (lambda x: F.conv2d(x, WEIGHT[:, :12], None, 2, 1, 1, 2), DEEP),
    "winograd": (lambda x: F.conv2d(x, WEIGHT, padding=1).relu(), DEEP),
    "winograd_any_size": (lambda x: F.conv2d(x, WEIGHT, padding=1), DEEP, randn(1, 24, 2, 7)),
    "depthwise": (lambda x: F.conv2d(x, WEIGHT[:24, :1], padding=1, groups=24), DEEP),
    "depthwise_in_place": (
        lambda x: F.conv2d(x, WEIGHT[:24, :1], None, (1, 2), 2, (2, 1), 24).relu(),
        channels_last(with_holes(DEEP)),
    ),
    "whole_vectors_of_filters": (
        lambda x: F.conv2d(x, WEIGHT[:24, :, :2], WEIGHT[0, :, 0, 0], padding=1)[..., 2:-1, 1:] * 2,
        channels_last(DEEP),
        channels_last(randn(1, 24, 3, 40)),
    ),
    "row_of_taps": (lambda x: F.conv2d(x, WEIGHT.flatten(2)[:, :, None, :7], padding=3), DEEP),
    "batched_product": (lambda x: x @ x.mT, IMAGE),
}
CHAINS = {
    "attention": (lambda x: F.scaled_dot_product_attention(x, x * 2, x, is_causal=True), IMAGE),
    "attention_any_size": (
        lambda x: (x @ x.mT / 9).softmax(-1) @ x,
        IMAGE,
        randn(2, 3, 2, 3),
        randn(2, 3, 70, 8),
    ),
    "two_layers": (
        lambda x: F.conv2d(
            F.conv2d(x, WEIGHT, None, 2).relu(), WEIGHT[:, :16, :1, :1].transpose(0, 1)
        ),
        DEEP,
    ),
}
GPU_PROGRAMS = {
    "first_maximum": (lambda x: x.round().flatten(2).max(2), with_holes(IMAGE)),
    "whole_argmin": (lambda x: x.round().argmin(), channels_last(IMAGE), randn(2, 3, 2, 3)),
    "instance_norm": (F.instance_norm, channels_last(DEEP)),
    "variance": (lambda x: x.var((0, 2, 3)), channels_last(DEEP), randn(1, 24, 2, 3)),
    "sliding_pool": (lambda x: F.avg_pool2d(x, 5, 1, 2), IMAGE),
    "added_transpose": (lambda x: x[..., :37] + x[..., 8:].mT, IMAGE),
}
ON_A_GPU = [
    *("padded_pool", "interleaved_pool", "bicubic", "elementwise", "softmax_any_size", "scatter"),
    *("transposed", "sum_of_columns", "padded_channels", "interleaved_bytes", *GPU_PROGRAMS),
]


def random_tile_size(rng, axis, old):
    size = rng.choice([1, 1, 2, 3, 4, 5, 8, 13, 16, 40])
    even = Even(size, rng.choice([1, 3, 8]))
    return rng.choice([old, f"size{axis}", size, size, even, f"size{axis} // 2"])


def random_passes(rng, old):
    def any_form(step):
        dim, bands = step.dim, plans.Bands(step.dim, rng.choice([1, 2, 4]))
        either = (False, True, f"in{dim} > out{dim}")
        pairs = plans.Pairs(dim, rng.choice(either), rng.choice([16, 32, 64]), rng.choice(either))
        sliding = plans.Sliding(dim, rng.random() < 0.5)
        forms = [sliding, sliding, bands, pairs, pairs, plans.Diagonals(dim)]
        return step if isinstance(step, plans.Rows) else rng.choice(forms)

    return tuple(map(any_form, rng.sample(old, len(old))))


def random_loops(rng, old):
    axes = [axis for loop in old for axis in loop]
    loops = []
    for axis in rng.choice([axes, rng.sample(axes, len(axes))]):
        loops += [(*loops.pop(), axis) if loops and rng.random() < 0.3 else (axis,)]
    return tuple(loops)


def random_gpu_plan(rng, plan):
    pick, row = rng.choice, getattr(plan, "row", ())
    row, loops = pick([(row, plan.loops)] * 3 + [((), (*plan.loops, row))])
    loops = random_loops(rng, loops)
    shared = {"when": plan.when, "loops": loops, "threads": pick((32, 64, 256))}
    tile = tuple(pick((1, 2, 5, 16, 32)) for _ in loops)
    reading, sources = tuple(rng.sample(range(len(loops)), len(loops))), pick([(), (0,), (1,)])
    several = {
        "results": pick((1, 1, 2, 5)),
        "along": pick(range(3)),
        "alignment": pick((1, 3, 32)),
    }
    several["adjacent"] = pick((False, True))
    teams = plans.Grid(
        **shared,
        row=row,
        team=pick((1, 4, 32, 64)),
        spacing=pick((1, 1, 4)),
        parts=pick((1, 3, "terms0 // 50")),
        lanes=pick((1, 2, 4, 8)),
        vectorize=pick(("results", "terms")),
    )
    staged = plans.Staged(**shared, tile=tile, reading=reading, sources=sources)
    return pick([*[teams] * 6, staged, plans.Grid(**shared, **several, lanes=pick((1, 1, 2, 8)))])


def random_plan(rng, plan):
    """For the same kernel as `plan`, but not always valid."""
    if isinstance(plan, plans.Grid | plans.Staged):
        return random_gpu_plan(rng, plan)
    unrolled, loops = getattr(plan, "unrolled", ()), getattr(plan, "loops", ())
    if unrolled and rng.random() < 0.5:
        unrolled, loops = (), (unrolled, *loops)
    shared = {"when": plan.when, "tile": getattr(plan, "tile", ()), "lanes": 8}
    if isinstance(plan, plans.Pointwise | plans.Transposed):
        pointwise = plans.Pointwise(**shared, loops=loops, unrolled=unrolled)
        plan = rng.choice([pointwise, plans.Transposed(**shared, loops=plan.loops, along=0)])
    elif isinstance(plan, plans.Winograd) and rng.random() < 0.2:
        plan = plans.Direct(**shared, pixels=1, blocks=1)
    is_depthwise = isinstance(plan, plans.Depthwise)
    choices = {
        **dict.fromkeys(("registers", "input_registers", "blocks"), (1, 2, 4)),
        **dict.fromkeys(("stores_input", "stores_sums", "unrolls_row"), (False, True)),
        **dict.fromkeys(("pixels", "patches"), (1, 1, 2, 5, 7)),
        **dict.fromkeys(("merges_input", "merges_channels"), (False, True)),
        "splits_pairs": (False, False, True),
        "margins": ((), (), (0, 3), (5, 9)),
        "tiles_per_task": (1, 3, "size0"),
        "channels": (0, 1, 5, 16),
        "prefetches": (0, 1, 3),
        "transposes": ("nothing", "sums", "results"),
        "lanes": (4, 8, 16),
        "vectorize": ("channels", "pixels") if is_depthwise else ("results", "terms", "few_terms"),
        "along": range(3),
    }
    new = {x.name: rng.choice(choices[x.name]) for x in fields(plan) if x.name in choices}
    if hasattr(plan, "passes"):
        new["passes"] = random_passes(rng, plan.passes)
    if hasattr(plan, "loops"):
        new["loops"] = random_loops(rng, loops)
    if hasattr(plan, "tile"):
        old = [1] * len(new["loops"]) if "loops" in new else plan.tile
        new["tile"] = tuple(random_tile_size(rng, *pair) for pair in enumerate(old))
    if isinstance(new.get("passes", [None])[-1], plans.Diagonals):  # Few tiles suit these.
        new["tile"] = (*[1] * (len(plan.tile) - 2), new["registers"], f"size{len(plan.tile) - 1}")
    return replace(plan, **new)


def replan(rng, module):
    """Gives each kernel other plans that are valid."""
    function, known = entry_function(module), backend_of(module).schedules
    placement = Placement(function)
    for op in (op for op in function.body.ops if op.name == "scf.execute_region"):
        kernel, chosen = placement.kernel(op), list(plans_of(op))
        for n, old in enumerate(chosen):
            for _ in range(ATTEMPTS):
                chosen[n] = random_plan(rng, old)
                try:
                    schedules_of(kernel, chosen, known)
                    break
                except torchloom.CompileError as error:
                    assert "plan" in str(error) or "there is no size" in str(error)
            else:
                pytest.fail(f"no random plan is valid in place of {old}")
        op.attributes[PLAN] = PlanAttr(tuple(chosen))


def replan_as_chain(rng, module):
    """As `replan`, with plans that put the two products into one chain."""
    for _ in range(ATTEMPTS):
        replan(rng, module)
        first = next(op for op in module.walk() if op.name == "loom.convolution").parent_op()
        first.attributes[PLAN] = PlanAttr((replace(*plans_of(first), starts_chain=True),))
        try:
            return pipelines.run(module, "loom-plan-kernels")
        except torchloom.CompileError as error:
            assert "chain" in str(error)
    pytest.fail("no random plans make a chain")


def try_plans(name, target, backends, replan=replan):
    function, *inputs = (PROGRAMS | CHAINS | GPU_PROGRAMS)[name]
    module, calling = import_entry(function, (inputs[0],), (ANY_SIZE,) if inputs[1:] else None)
    set_target(module, target)
    pipelines.run(module, pipelines.TO_LOOM, pipelines.TO_PLANS)
    planned = source_of(module)
    for seed in range(TRIALS):
        replan(random.Random(f"{name} {seed}"), module := parse_source(planned))
        written = [op.attributes[PLAN] for op in module.walk() if PLAN in op.attributes]
        try:
            pipelines.run(module := parse_source(source_of(module)), pipelines.TO_LOOPS)
            followed = {plan for op in module.ops for plan in plans_of(op)}
            assert followed == {plan for attribute in written for plan in attribute.data}
            for program in (build_program(module, calling, backend) for backend in backends):
                for x in inputs:
                    assert_same(program(x), function(x))
        except Exception as error:
            error.add_note("\n".join([f"seed {seed}, with the plans", *map(str, written)]))
            raise


@pytest.mark.parametrize("name", PROGRAMS)
def test_random_plans_for_a_cpu(name):
    with collector_paused(), torch.no_grad():
        try_plans(name, None, ["interpreter", "native"])


@pytest.mark.parametrize("name", CHAINS)
def test_random_chains(name):
    with collector_paused(), torch.no_grad():
        try_plans(name, None, ["interpreter", "native"], replan_as_chain)


@pytest.mark.parametrize("name", ON_A_GPU)
def test_random_plans_for_a_gpu(name):
    with collector_paused():
        try_plans(name, "cuda", ["interpreter"])
