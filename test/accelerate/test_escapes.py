"""A placeholder is an ordinary tensor, wherever the callable's code takes it."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils import dlpack
from torch.utils.flop_counter import FlopCounterMode
from torchvision import tv_tensors

import torchloom
from torchloom.deferred.placeholders import alias_of

IMAGE = torch.randint(0, 256, (3, 120, 130), dtype=torch.uint8)


class Labelled(torch.Tensor):
    pass


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def halved(x: torch.Tensor) -> torch.Tensor:
    return x.mul_(0.5).unsqueeze_(0).sum(1) + x


def under(context):
    def use(x):
        with context():
            return x * 3 + torch.ones(130)

    return use


USES = {
    "numpy": lambda x: torch.from_numpy(x.numpy()),
    "asarray": lambda x: torch.from_numpy(np.asarray(x)),
    "write through numpy": lambda x: (x.numpy().fill(3), x + 1)[1],
    "dlpack": lambda x: torch.from_numpy(np.from_dlpack(x)),
    "tolist": lambda x: torch.tensor(x.tolist()),
    "item": lambda x: torch.tensor(x[0, 3, 4].item()),
    "float": lambda x: torch.tensor([float(x[0, 3, 4]), int(x[1, 2, 3]), bool(x[0, 0, 0])]),
    "text": lambda x: torch.tensor(list(f"{x} {x[0, 0, 0]:.3f}".encode())),
    "tensor of tensors": lambda x: torch.tensor([[0.0] * 9 + [x[1, 1, 1]]] * 9),
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float64),
    "constructor": lambda x: torch.Tensor(x) + 1,
    "iteration": lambda x: sum(x),
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "pickle for a queue": lambda x: torch.tensor(bool(ForkingPickler.dumps(x))) * x,
    "save": saved_and_loaded,
    "storage": lambda x: torch.empty(0).set_(x.untyped_storage(), 0, x.shape, x.stride()),
    "address": lambda x: torch.tensor(x[1].data_ptr() - x.data_ptr()),
    "shared memory": lambda x: x.share_memory_(),
    "parameter": lambda x: torch.nn.Parameter(x) * 2,
    "requires_grad_": lambda x: x.requires_grad_(),
    "resize_": lambda x: x.resize_(10, 10),
    "set_": lambda x: x.set_(torch.ones(400, 400)),
    "_make_subclass": lambda x: torch.Tensor._make_subclass(Labelled, x) + 1,
    "as_subclass": lambda x: torch.Tensor.as_subclass(x, Labelled) + 1,
    "t_": lambda x: x[0].t_(),
    "out": lambda x: torch.neg(torch.ones(3, 120, 130), out=x),
    "aten op": lambda x: torch.ops.aten.add_.Tensor(x, x),
    "torchscript": lambda x: torch.jit.script(halved)(x),
    "layer": lambda x: F.conv2d(x, torch.ones(2, 3, 3, 3, requires_grad=True)),
    "vmap": lambda x: torch.vmap(lambda plane: plane * plane[0])(x),
    "no_grad": under(torch.no_grad),
    "inference_mode": under(torch.inference_mode),
    "autocast": under(lambda: torch.autocast("cpu")),
    "default device": under(lambda: torch.device("cpu")),
    "dispatch mode": under(lambda: FlopCounterMode(display=False)),
    "program": lambda x: torchloom.compile(torch.nn.ReLU(), (x,))(x),
    "torch.compile": lambda x: torch.compile(lambda y: y * 2 + 1, backend="torchloom")(x),
}


def on_another_thread(use, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(use, x).result()


@pytest.mark.parametrize("run", [lambda use, x: use(x), on_another_thread], ids=["here", "thread"])
@pytest.mark.parametrize("name", USES)
def test_a_use_gives_eagers_result(name, run):
    were_deferred = []

    def fn(image):
        x = image.float() - 128
        were_deferred.append(alias_of(x) is not None)
        return run(USES[name], x), x * 2, x

    for actual, expected in zip(torchloom.accelerate(fn)(IMAGE), fn(IMAGE), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
        assert (actual.requires_grad, vars(actual)) == (expected.requires_grad, {})
    assert were_deferred == [True, False]


def test_a_subclass_can_be_constructed_from_it():
    class Tagged(torch.Tensor):
        def __new__(cls, x):
            return super().__new__(cls, x)

    first = torchloom.accelerate(lambda x: Labelled(x / 255))(IMAGE)
    second = torchloom.accelerate(lambda x: Tagged(x / 255))(IMAGE)
    assert (type(first), type(second)) == (Labelled, Tagged)
    assert torch.equal(first, IMAGE / 255)
    assert torch.equal(second, IMAGE / 255)


def test_what_would_swap_its_pixels_is_an_error():
    def copies_attributes(image):
        x, y = image + 1, image + 2
        vars(x).update(vars(y))
        return x

    with pytest.raises(torchloom.TorchloomError, match="__dict__ of a tensor"):
        torchloom.accelerate(copies_attributes)(IMAGE)
    with pytest.raises(RuntimeError, match="has not computed yet"):
        torchloom.accelerate(lambda x: torch.Tensor.set_(x / 255, torch.ones(4)))(IMAGE)


def test_making_a_tv_tensor_computes_nothing():
    is_deferred = torchloom.accelerate(lambda x: bool(alias_of(tv_tensors.Image(x / 255))))
    assert is_deferred(IMAGE)


def test_it_can_be_assigned_as_data():
    def fn(image):
        y = torch.empty(0)
        y.data = image / 255
        return y

    assert torch.equal(torchloom.accelerate(fn)(IMAGE), IMAGE / 255)


def test_native_code_that_asks_for_an_address_is_told_what_to_do():
    def fn(image, prepare):
        prepare(x := image / 255)
        return dlpack.from_dlpack(dlpack.to_dlpack(x))

    fast = torchloom.accelerate(fn)
    with pytest.raises(RuntimeError, match=r"call the tensor's data_ptr\(\) first"):
        fast(IMAGE, id)
    assert torch.equal(fast(IMAGE, lambda x: x.data_ptr()), IMAGE / 255)


@pytest.mark.parametrize("is_whole", [True, False])
def test_dynamo_sees_neither_the_recorder_nor_a_placeholder(is_whole):
    def backend(graph, examples):
        graphs.append(graph)
        return lambda *args: graph(*map(dlpack.from_dlpack, map(dlpack.to_dlpack, args)))

    def inner(x):
        return (x[None] * 2 + 1).sin()

    torch.compiler.reset()
    graphs, compiled = [], torch.compile(inner, backend=backend, fullgraph=is_whole)
    fast = torchloom.accelerate(lambda image: compiled(image / 255) - 1)
    for _ in range(2):
        assert torch.equal(fast(IMAGE), inner(IMAGE / 255) - 1)
    assert len(graphs) == 1
    assert "the rest of the call: it uses torch.compile" in fast.report()


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, image, gain):
        context.save_for_backward(x := image.float())
        return x * gain.item()

    @staticmethod
    def backward(context, gradient):
        return None, (gradient * context.saved_tensors[0]).sum()


@pytest.mark.parametrize(
    "fn",
    [
        lambda image, gain: image.float() / 255 * gain,
        lambda image, gain: (image.float() / 255).mul_(gain),
        lambda image, gain: (x := image / 255, x[0].mul_(gain), x)[0],
        lambda image, gain: (x := image / 255, x.__setitem__(0, gain), x)[0],
        lambda image, gain: F.interpolate((image * gain)[None], (150, 150), mode="bilinear"),
        lambda image, gain: Scaled.apply(image.flip(2), gain),
    ],
)
def test_gradients_are_kept(fn):
    gain = torch.tensor(1.5, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(f(IMAGE, gain).sum(), gain) for f in (torchloom.accelerate(fn), fn)
    )
    assert actual == expected
