"""Calling a program: what it takes, what it gives, and what it refuses."""

import gc
import random
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, channels_last, integers, randn

import torchloom
from torchloom import InputError

SHAPE = (2, 3, 64, 48)  # The result is large enough for its memory to be recycled.
X = randn(*SHAPE)
Pair = namedtuple("Pair", ["low", "high"])


def blur(image):
    return F.avg_pool2d(image, 3, 1, 1)


@pytest.fixture(scope="module", params=["native", "interpreter"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def program(backend):
    return torchloom.compile(blur, (X,), backend=backend)


TENSORS = {
    "channels last": lambda: channels_last(X),
    "sliced": lambda: randn(2, 3, 130, 50)[:, :, 1:129:2, 2:],
    "offset": lambda: randn(3, 3, 64, 48)[1:],
    "transposed": lambda: randn(2, 3, 48, 64).mT,
    "expanded": lambda: randn(1, 3, 1, 48).expand(SHAPE),
    "negated lazily": lambda: torch.complex(X, X).conj().imag,
    "requires grad": lambda: X.clone().requires_grad_(),
    "parameter": lambda: torch.nn.Parameter(channels_last(X)),
}
ARRAYS = {
    "plain": lambda a: a,
    "reversed": lambda a: a[::-1, :, :, ::-1],
    "column-major": np.asfortranarray,
    "broadcast": lambda a: np.broadcast_to(a[:1, :1], SHAPE),
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(SHAPE),
    "unaligned": lambda a: np.frombuffer(b"." + a.tobytes(), a.dtype, offset=1).reshape(SHAPE),
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
}


@pytest.mark.parametrize("name", TENSORS)
def test_any_tensor_is_accepted_and_left_alone(program, name):
    x = TENSORS[name]()
    before = x.detach().clone()
    assert_same(program(x), blur(before), layout=False)
    assert torch.equal(x, before)


@pytest.mark.parametrize("name", ARRAYS)
def test_any_array_is_accepted_and_gives_an_array(program, name):
    array = ARRAYS[name](X.numpy().copy())
    before, was_writeable = array.astype(np.float32, order="C"), array.flags.writeable
    result = program(array)
    assert type(result) is np.ndarray
    assert result.flags.writeable
    assert_same(torch.from_numpy(result), blur(torch.from_numpy(before)))
    assert np.array_equal(array, before)
    assert array.flags.writeable == was_writeable


def test_bfloat16_arrays_and_mixed_kinds(backend):
    x = randn(5, dtype=torch.bfloat16)
    array = x.float().numpy().astype(ml_dtypes.bfloat16)
    program = torchloom.compile(torch.mul, (array, array), backend=backend)
    assert program(array, array).dtype == ml_dtypes.bfloat16
    assert program(array, array).astype(float).tolist() == (x * x).tolist()
    assert_same(program(array, x), x * x, exact=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), r"expected 1 argument \(image\), but got 0"),
        ((X, X), r"expected 1 argument \(image\), but got 2"),
        ((X.double(),), r"expected float32\[2, 3, 64, 48\] for image, but got float64\[2, 3, 64"),
        ((X.int().numpy(),), r"expected float32.* but got int32\[2, 3, 64, 48\]"),
        ((X[:1],), r"\[2, 3, 64, 48\] for image, but got float32\[1, 3, 64, 48\]; .* as dynamic"),
        ((X[None].numpy(),), r"but got float32\[1, 2, 3, 64, 48\]"),
        ((np.array(["x"], np.dtypes.StringDType()),), "but got StringDType"),
        (([1.0],), "but got list, which is neither"),
        ((None,), "but got NoneType"),
        ((X.to("meta"),), "a tensor on meta; pass one on the CPU"),
        ((X.to_sparse(),), "sparse"),
    ],
)
def test_a_wrong_argument_is_described(program, arguments, message):
    with pytest.raises(InputError, match=message):
        program(*arguments)


def test_arguments_may_be_named(program):
    assert_same(program(image=X), blur(X))
    with pytest.raises(InputError, match=r"\(image\), but got 1 \(by name: picture\)"):
        program(picture=X)


def test_sizes_that_do_not_fit_are_refused_and_do_no_harm(backend):
    def add(a, b):
        return a + b

    sizes = {0: torch.export.Dim("n")}
    a, b = randn(4, 2), randn(5, 2)
    program = torchloom.compile(add, (a, a), dynamic_shapes=(sizes, sizes), backend=backend)
    with pytest.raises(InputError, match=r"a = float32\[4, 2\], b = float32\[5, 2\]"):
        program(a, b)
    assert_same(program(b, b), b + b)


def test_nests_go_in_and_come_out(backend):
    def nested(images, extra):
        total = images[0] + images[1]
        return {"pair": Pair(total, [extra["bias"] * 2]), "nothing": None, "count": 2}

    a, b, c = (randn(3, seed=seed) for seed in range(3))
    program = torchloom.compile(nested, ([a, b], {"bias": c}), backend=backend)
    assert_same(program([b, c], {"bias": a}), nested([b, c], {"bias": a}))
    with pytest.raises(InputError, match="expected a list of 2 for images, but got a list of 1"):
        program([a], {"bias": c})
    with pytest.raises(InputError, match=r"for extra\['bias'\], but got float32\[2\]"):
        program([a, b], {"bias": c[:2]})


def test_results_share_no_memory_with_inputs_weights_or_each_other(backend):
    weight = randn(4, seed=1)

    def repeating(x):
        y = x + 1
        return y, y, x, x.view(2, 2), weight

    x = randn(4)
    program = torchloom.compile(repeating, (x,), backend=backend)
    expected = [y.clone() for y in repeating(x)]
    for result, wanted in zip(program(x), expected):
        assert_same(result, wanted)
        result.zero_()
    assert_same(list(program(x)), expected)


def test_a_constant_argument_must_stay_as_it_was(backend):
    def scale(x, factor):
        return x * factor

    x = integers(3)
    program = torchloom.compile(scale, (x, 1), backend=backend)
    assert_same(program(x, 1), x)
    for other in (2, 1.0, True, x):
        with pytest.raises(InputError, match="expected 1 for factor, as when compiling"):
            program(x, other)


def test_numbers_go_in_and_come_out(backend, tmp_path):
    path = tmp_path / "negate.mlir"
    path.write_text("""func.func @main(%n: !torch.int) -> !torch.int {
        %0 = torch.aten.neg.int %n : !torch.int -> !torch.int
        return %0 : !torch.int
    }""")
    program = torchloom.compile(path, backend=backend)
    assert_same((program(3), program(np.int8(-4))), (-3, 4))
    for wrong, message in ((1.5, "but got float"), (2**63, "does not fit in 64 bits")):
        with pytest.raises(InputError, match=f"expected a Python int .*{message}"):
            program(wrong)


@pytest.mark.parametrize("convert", [torch.Tensor.clone, torch.Tensor.numpy])
def test_results_outlive_later_calls_and_the_program(backend, convert):
    program = torchloom.compile(blur, (X,), backend=backend)
    inputs = [randn(*SHAPE, seed=seed) for seed in range(4)]
    views = []
    for x in inputs:
        views.append(program(convert(x))[1])
        program(convert(X))
    del program
    gc.collect()
    assert_same(list(map(torch.as_tensor, views)), [blur(x)[1] for x in inputs])


def test_a_call_is_checked_though_the_one_before_was_nearly_the_same():
    def function(x, index):
        return x[index] * 2

    x, index = randn(4, 4), torch.tensor([0, 3])
    program = torchloom.compile(function, (x, index))
    hollow = x.clone()
    hollow.untyped_storage().resize_(0)
    for other in (x + 1, x.T, torch.complex(x, x).conj().imag, x[0].expand(4, 4), x.numpy()):
        program(x, index)
        assert_same(program(other, index), function(torch.as_tensor(other), index), layout=False)
    for other in (x.int(), x[:3], x.to("meta"), x.to_sparse(), hollow, None):
        program(x, index)
        with pytest.raises(InputError, match="expected float32"):
            program(other, index)
    program(x, index)
    with pytest.raises(InputError, match=r"called with x = float32\[4, 4\]"):
        program(x, index + 1)
    assert_same(program(x, index), function(x, index))
    with pytest.warns(UserWarning, match="x requires a gradient") as caught:
        program(x.clone().requires_grad_(), index)
    assert caught[0].filename == __file__


class Redirected(torch.Tensor):
    """It tells the sizes and the address of another tensor."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return function(args[0].inner, *args[1:], **(kwargs or {}))


def redirected(x):
    outer = torch.empty(0).as_subclass(Redirected)
    outer.inner = x
    return outer


@pytest.mark.parametrize("has_guards", [True, False], ids=["private API", "public API"])
def test_calls_may_follow_each_other_in_any_order(has_guards, monkeypatch):
    def function(x, y, n):
        return (x - y).repeat(n, 1), x.nonzero()

    if not has_guards:
        monkeypatch.setattr("torchloom.base.torch_calls._guards", None)
    sizes, x = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC), randn(4, 4)
    shapes = sizes, sizes, torch.export.Dim.DYNAMIC
    program = torchloom.compile(function, (x, -x, 2), dynamic_shapes=shapes)
    wide, negated = randn(4, 9).relu(), torch.complex(x, x).conj().imag
    firsts = x, x.relu(), x.T, negated, wide, wide[:, :4], wide[:, 3:7], wide[:2], wide[:0]
    kinds = lambda x: x, torch.nn.Parameter, redirected, lambda x: x.resolve_neg().numpy()
    draw = random.Random(0).choice
    with torch.no_grad():
        for _ in range(800):
            first, kind, n = draw(firsts), draw(kinds), draw((2, 2, 3))
            second = draw((first, first + 1))
            given = kind(first)
            results = program(given, given if second is first else kind(second), n)
            assert isinstance(results[0], np.ndarray) == isinstance(given, np.ndarray)
            for result, expected in zip(results, function(first, second, n), strict=True):
                assert torch.equal(torch.as_tensor(result), expected)
    for n in (2**64 + 2, 2.0, True, "2"):
        program(x, -x, 2), program(x, -x, 2)
        with pytest.raises(InputError, match="expected a Python int for n"):
            program(x, -x, n)


def test_a_call_without_gradients_is_no_precedent_for_one_with_them():
    program, x = torchloom.compile(torch.neg, (randn(3),)), randn(3).requires_grad_()
    with torch.no_grad():
        program(x), program(x)
    with pytest.warns(UserWarning, match="requires a gradient"):
        program(x)


def test_a_repeated_call_skips_the_checks(monkeypatch):
    sizes = {0: torch.export.Dim.DYNAMIC}, torch.export.Dim.DYNAMIC
    program = torchloom.compile(lambda x, n: x * n, (randn(3), 2), dynamic_shapes=sizes)
    inputs = randn(3), randn(5), randn(5).numpy()
    for x in inputs * 2:
        program(x, 2)
    monkeypatch.delattr(torchloom.Program, "_check_and_run")
    for n, x in enumerate(inputs * 2, 3):
        assert program(x + 1, n).tolist() == ((x + 1) * n).tolist()


def test_repr_shows_the_signature(program):
    assert "(image: float32[2, 3, 64, 48]) -> float32[2, 3, 64, 48]" in repr(program)


def test_torch_compile_does_not_trace_a_program():
    sizes = None, torch.export.Dim.DYNAMIC
    program = torchloom.compile(lambda x, n: x * n, (x := randn(3), 2), dynamic_shapes=sizes)
    outer = torch.compile(lambda x, n: program(x + 1, n) - 1, backend="eager")
    for n in (2, 3, 4):
        assert_same(outer(x, n), (x + 1) * n - 1)
        assert_same(torch.compile(program, backend="eager")(x, n), x * n)
