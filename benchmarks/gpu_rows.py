"""The rows of the benchmark on a GPU. Making one compiles and checks its contenders."""

import warnings
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from checks import is_near, require_eagers_answer
from gradient_workloads import STEPS, leaf
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torchvision import ops
from torchvision.transforms import v2
from variations import VARIATIONS, planes
from workloads import KERNELS, MODELS, kernel

import torchloom

Function = Callable[..., Any]
Peer = Callable[[Function], Function]  # `torch.compile`, with its options

_NETWORK_TOLERANCE = 1e-4
_ERROR_RATIO = 3  # Ours may err this many times as much as eager does on the GPU.
_LONGEST_REASON = 300  # characters
_DRAWS = 12  # enough for a random transform to have met all of its programs


@dataclass
class Row:
    contenders: dict[str, Function]
    inputs: tuple[Tensor, ...]
    is_replayed: bool = False
    is_like_a_copy: bool = False


def moved(nest: Any, device: str) -> Any:
    def move(x: Tensor) -> Tensor:
        return x.detach().to(device).requires_grad_(x.requires_grad)

    return tree_map_only(Tensor, move, nest)


def _with_peers(ours: Function, eager: Function, peer: Function, accepts: Function) -> Any:
    contenders = {"torchloom": ours}
    for name, function in {"eager": eager, "inductor": peer}.items():
        try:
            reason = "" if accepts(function) else "its answer is wrong"
        except Exception as error:  # such as a dtype that its kernel lacks
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:_LONGEST_REASON]}"
        if reason:  # A peer that never runs would flatter us.
            warnings.warn(f"torchloom is not compared with {name}: {reason}", stacklevel=1)
        else:
            contenders[name] = function
    return contenders


def kernel_row(workload: Any, peer: Peer, waits: bool = False) -> Row:
    module, inputs = workload()
    expected, inputs = module(*inputs), moved(inputs, "cuda")
    program = torchloom.compile(module.cuda(), inputs)
    require_eagers_answer("a kernel", moved(program(*inputs), "cpu"), expected)
    contenders = _with_peers(
        program, module, peer(module), lambda f: is_near(moved(f(*inputs), "cpu"), expected)
    )
    return Row(contenders, inputs, not waits, not waits)


def model_row(workload: Any, dtype: torch.dtype, peer: Peer) -> Row:
    """Eager rounds to TF32 or to 16 bits. So each error is taken from float32 on the CPU."""
    module, inputs = workload()
    module, inputs = module.to(dtype), tuple(x.to(dtype) for x in inputs)
    expected = tree_leaves(deepcopy(module).float()(*(x.float() for x in inputs)))
    module, inputs = module.cuda(), moved(inputs, "cuda")

    def error(function: Function) -> float:
        pairs = zip(tree_leaves(function(*inputs)), expected, strict=True)
        shares = [(x.cpu().float() - y).abs().max() / y.abs().max().clamp(1e-30) for x, y in pairs]
        return torch.stack(shares).max().item()

    most = max(_ERROR_RATIO * error(module), _NETWORK_TOLERANCE, 2 * torch.finfo(dtype).eps)
    if not (own := error(program := torchloom.compile(module, inputs))) <= most:
        raise AssertionError(f"torchloom is off by {own:.2g}, where {most:.2g} is allowed")
    # Ruling a peer out would flatter us.
    contenders = _with_peers(program, module, peer(module), lambda f: error(f) <= 10 * most)
    return Row(contenders, inputs, is_replayed=True)


def gradient_row(workload: Any, is_program: bool, peer: Peer) -> Row:
    """A forward and a backward pass, by `gradients=True` or else by `torch.compile`."""
    function, inputs = workload()
    seeds = {"cpu": [torch.randn(y.shape) for y in tree_leaves(function(*inputs))]}
    seeds["cuda"] = moved(seeds["cpu"], "cuda")

    @torch.enable_grad()
    def step(forward: Function, *inputs: Tensor) -> Any:
        results, wanted = tree_leaves(forward(*inputs)), [x for x in inputs if x.requires_grad]
        return results, torch.autograd.grad(results, wanted, seeds[wanted[0].device.type])

    expected, inputs = step(function, *inputs), moved(inputs, "cuda")
    if is_program:
        ours = partial(step, torchloom.compile(function, inputs, gradients=True))
    else:
        ours = partial(step, torch.compile(function, backend="torchloom", dynamic=False))
    require_eagers_answer("a gradient", moved(ours(*inputs), "cpu"), expected, layout=False)
    peers = partial(step, function), partial(step, peer(function))
    contenders = _with_peers(ours, *peers, lambda f: is_near(moved(f(*inputs), "cpu"), expected))
    return Row(contenders, inputs)


def accelerated_row(transform: Any, shape: tuple[int, ...], peer: Peer) -> Row:
    """`torch.compile` is no peer here, as it would compile anew for each draw."""
    fast, images = torchloom.accelerate(transform), planes(*shape).cuda()
    for seed in range(_DRAWS):
        results = []
        for function in (fast, transform):
            torch.manual_seed(seed)
            results.append(function(images))
        require_eagers_answer("a transform", *results)
    return Row({"torchloom": fast, "eager": transform}, (images,))


def boxes(count: int, size: int) -> Tensor:
    corners = torch.rand(count, 2) * size * 0.75
    return torch.cat([corners, corners + 1 + torch.rand(count, 2) * size * 0.25], 1)


def regions(count: int, size: int) -> Tensor:
    return torch.cat([torch.randint(2, (count, 1)), boxes(count, size)], 1)


def aligned(x: Tensor, places: Tensor) -> Tensor:
    return ops.roi_align(x, places, 7, 0.125, 2)


def suppressed(corners: Tensor, scores: Tensor) -> Tensor:
    return ops.nms(corners, scores, 0.5)


_NORMALIZE = [v2.ToDtype(torch.float32, True), v2.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.4))]
_TRANSFORMS = {
    "crop_and_normalize": v2.Compose([v2.RandomCrop(224), v2.RandomHorizontalFlip(), *_NORMALIZE]),
    "colours": v2.Compose([v2.ColorJitter(0.4, 0.4, 0.0, 0.1), *_NORMALIZE]),
}
_STEPS = STEPS | {"roi_align": lambda: (aligned, (leaf(2, 64, 100, 100), regions(256, 800)))}

ROWS: dict[str, Callable[[Peer], Row]] = {
    **{f"kernels/{name}": partial(kernel_row, x) for name, x in KERNELS.items()},
    **{f"variations/{name}": partial(kernel_row, x) for name, x in VARIATIONS.items()},
    "detection/roi_align": partial(
        kernel_row, lambda: kernel(aligned, torch.randn(2, 256, 100, 100), regions(512, 800))
    ),
    "detection/nms": partial(
        kernel_row,
        lambda: kernel(suppressed, boxes(2000, 800), torch.randperm(2000).float()),
        waits=True,
    ),
    **{
        f"accelerate/{name}_{count}": partial(accelerated_row, transform, (count, 3, 256, 256))
        for name, transform in _TRANSFORMS.items()
        for count in (1, 256)
    },
    **{f"training/{name}": partial(gradient_row, x, False) for name, x in _STEPS.items()},
    **{f"gradients/{name}": partial(gradient_row, x, True) for name, x in _STEPS.items()},
    **{
        f"{dtype}/{name}": partial(model_row, workload, getattr(torch, dtype))
        for dtype in ("float16", "float32", "bfloat16")
        for name, workload in MODELS.items()
    },
}
