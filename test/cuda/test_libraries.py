"""Convolutions, products and attention on a GPU, which are calls of PyTorch's libraries."""

import pickle
import re
import shutil
import weakref
from dataclasses import replace
from functools import reduce

import pytest
import torch
import torch.nn.functional as F
from emulator import emulated
from harness import ANY_SIZE, assert_same, case, channels_last, checked_on_gpu, integers, randn
from torch import nn
from torch.export import Dim

import torchloom
from torchloom.compiler import build_program
from torchloom.dialects.printer import to_text
from torchloom.dialects.targets import set_target
from torchloom.driver.compilation import import_entry, lower_module
from torchloom.frontend.mlir.parser import parse_text
from torchloom.frontend.pytorch.capture.export import capture
from torchloom.runtime import external

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="the emulator needs a C compiler")
attention = F.scaled_dot_product_attention


def seeded(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make().eval()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.body = nn.Sequential(
            *(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.SiLU()),
            *(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 8, 1)),
        )
        self.head = nn.Linear(8, 20)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.body(x)).relu().mean((2, 3)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.packed, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        heads = self.packed(x).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        return x + self.out(attention(*heads.unbind()).transpose(1, 2).flatten(2))


def dense_block(x, w):
    y = F.conv2d(x, w, padding=1).relu()
    both = torch.cat([y, F.conv2d(y, w, padding=1)], 1)
    return both, F.conv2d(both[:, 3:7], w)


def repeated(x, w):
    return torch.while_loop(
        lambda n, y: n < 3, lambda n, y: (n + 1, (y @ w).tanh() @ w), (torch.tensor(0), x)
    )[1]


def chosen(x, w):
    return torch.cond(x.sum() > 0, lambda: x @ w, lambda: (x @ w.T) @ w)


def heads(count, tokens, width=8, seed=0):
    return randn(2, count, tokens, width, seed=seed)


QKV = heads(4, 5), heads(4, 7, seed=1), heads(4, 7, 16, seed=2)
FILTERS = randn(4, 4, 3, 3)
CASES = {
    **{
        f"network in {dtype}": case(
            seeded(Residual).to(dtype), randn(2, 3, 20, 24, dtype=dtype), tolerance=tolerance
        )
        for dtype, tolerance in (
            (torch.float32, None),
            (torch.float64, None),
            (torch.float16, 2**-8),  # of several layers, each of which rounds
            (torch.bfloat16, 2**-5),
        )
    },
    "network of any size": case(
        seeded(Residual),
        randn(2, 3, 20, 24),
        dynamic=({0: Dim.DYNAMIC, **ANY_SIZE},),
        also=[(randn(1, 3, 9, 31),), (randn(0, 3, 9, 9),), (randn(3, 3, 1, 1),)],
    ),
    "channels last": case(F.conv2d, channels_last(randn(2, 4, 6, 5)), FILTERS),
    "1-D": case(lambda x, w: F.conv1d(x, w, None, 2, 3, 2), randn(2, 3, 17), randn(5, 3, 4)),
    "3-D, in groups": case(
        lambda x, w, b: F.conv3d(x, w, b, padding="same", groups=2),
        *(randn(1, 4, 4, 5, 6), randn(6, 2, 3, 2, 3), randn(6)),
    ),
    "transposed": case(
        lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, (1, 0)),
        *(randn(2, 4, 5, 6), randn(4, 3, 3, 3), randn(3)),
    ),
    "transposed, with paddings from its sizes": case(
        lambda x, w: F.conv_transpose2d(
            x, w, None, (3, 1), (1, x.shape[3] // 4), (x.shape[2] % 3, 0)
        ),
        *(randn(2, 4, 5, 6), randn(4, 3, 3, 3)),
        dynamic=(ANY_SIZE, None),
        also=[(randn(2, 4, *size), randn(4, 3, 3, 3)) for size in ((3, 9), (7, 3))],
    ),
    "one pixel, one channel": case(F.conv2d, randn(1, 1, 1, 1), randn(1, 1, 1, 1)),
    "uniform operands": case(lambda x: F.conv2d(x, torch.ones(2, 4, 3, 3)), randn(1, 4, 5, 5)),
    "pieces of a concatenation": case(dense_block, randn(2, 4, 6, 5), FILTERS),
    "vectors": case(lambda m, v: (m @ v, v @ m, v @ v, F.linear(m, v)), randn(9, 9), randn(9)),
    "views": case(
        lambda x, y: (x @ y.mT, x[:, 1:, ::2] @ y[..., 3:11].mT, x.flip(1) @ y[:1].mT),
        *(randn(3, 8, 16), randn(3, 24, 16)),
    ),
    "a bias for each row": case(F.linear, randn(5, 9), randn(12, 9), randn(5, 1)),
    "integers": case(
        lambda x, w: (F.conv2d(x, w), x @ x),
        *(integers(1, 2, 9, 9, dtype=torch.int64), integers(3, 2, 2, 2, dtype=torch.int64)),
    ),
    "no inner axis": case(torch.mm, randn(3, 0), randn(0, 4)),
    "any inner axis": case(
        lambda x: x @ x.T, randn(9, 12), dynamic=({1: Dim.DYNAMIC},), also=[(randn(9, 0),)]
    ),
    "in a loop": case(repeated, randn(9, 9), randn(9, 9) / 4),
    "in a branch": case(
        chosen, randn(9, 9).abs(), randn(9, 9), also=[(-randn(9, 9).abs(), randn(9, 9))]
    ),
    "attention": case(
        seeded(Attention), randn(2, 6, 32), dynamic=({1: Dim.DYNAMIC},), also=[(randn(2, 1, 32),)]
    ),
    "causal attention": case(lambda *qkv: attention(*qkv, is_causal=True, scale=0.2), *QKV),
    "masked attention": case(attention, *QKV, (randn(5, 7) > 0).index_fill(0, torch.tensor(1), 0)),
    "attention with a bias": case(attention, *QKV, randn(4, 1, 7)),
    "grouped attention": case(
        lambda *qkv: attention(*qkv, enable_gqa=True), heads(4, 5), heads(2, 7), heads(2, 7, seed=1)
    ),
    "grouped attention that broadcasts values": case(
        lambda *qkv: attention(*qkv, enable_gqa=True), heads(4, 9), heads(4, 9), heads(2, 9, seed=1)
    ),
    "attention that broadcasts": case(attention, heads(4, 9), heads(1, 9), heads(1, 9, seed=1)),
}
test_on_a_device = checked_on_gpu(CASES)


def at_level(level, model, inputs=None):
    module, _ = import_entry(model, inputs, None)
    set_target(module, "cuda")
    lower_module(module, level, lambda step: None)
    return to_text(module)


@pytest.mark.parametrize("backend", ["grid", pytest.param("emulated", marks=needs_cc)])
@pytest.mark.parametrize("name", CASES)
def test_calls(name, backend):
    replace(CASES[name], backends=[backend]).check()


@pytest.mark.parametrize("level", ["linalg", "plans", "loops"])
@pytest.mark.parametrize(
    "name", [name for name in CASES if re.search("attention|transposed|float32|vectors", name)]
)
def test_the_text_of_each_level_runs(name, level):
    """As linalg, a call has its plain meaning."""
    own = CASES[name]
    module = parse_text(at_level(level, capture(own.function, own.inputs, own.dynamic)))
    assert ("loom.external" in to_text(module)) == (level != "linalg") or "broadcasts" in name
    if level == "plans":
        lower_module(module, "loops", lambda step: None)
    with torch.no_grad():
        expected = own.function(*own.inputs)
    assert_same(build_program(module, None, "interpreter")(*own.inputs), expected)


def steps(model, *inputs):
    """The kernels and the calls, in order."""
    main = at_level("loops", model, inputs).partition("func.func private")[0]
    return re.findall(r'(?:func\.call @|external_call ")([a-z]+)', main)


def test_only_fused_kernels_are_between_the_calls():
    assert steps(seeded(Residual).half(), randn(2, 3, 20, 24).half()) == [
        *("pointwise", "convolution", "separable", *["convolution", "pointwise"] * 3),
        *("pointwise", "linear", "pointwise"),
    ]


def test_attention_reads_and_writes_its_heads_in_place():
    assert steps(seeded(Attention), randn(2, 6, 32)) == [
        *("linear", "attention", "linear", "pointwise")
    ]


def test_attention_gets_no_expanded_keys():
    def shared(query, key):
        return attention(query, *[key.repeat(1, 4, 1, 1)] * 2)

    assert steps(shared, heads(4, 9), heads(1, 9))[:2] == ["pointwise", "attention"]


def test_an_fft_takes_no_product_that_may_round_to_tf32():
    assert "matmul" not in steps(lambda x: torch.fft.rfft(x).abs(), randn(4, 16))


@pytest.fixture
def driver():
    if not shutil.which("cc"):
        pytest.skip("the emulator needs a C compiler")
    with emulated() as driver:
        yield driver
    assert not driver.contexts


@pytest.fixture
def convolutions(monkeypatch):
    """For each convolution that a program asks for: its input, its weights, and its result."""
    seen, convolution = [], torch.convolution

    def watched(x, weights, *options):
        seen.append((x, weights, result := convolution(x, weights, *options)))
        return result

    monkeypatch.setattr(torch, "convolution", watched)
    return seen


@pytest.mark.parametrize(
    ("dtype", "are_channels_last"),
    [
        (torch.bfloat16, [True] * 4),
        (torch.float32, [True, True, False, True]),
        (torch.float64, [False] * 4),
    ],
)
def test_the_layout_that_a_library_gets(driver, convolutions, dtype, are_channels_last):
    x = randn(2, 3, 20, 24, dtype=dtype)
    torchloom.compile(seeded(Residual).to(dtype), (x,), backend="cuda")(x)
    for tensors, is_last in zip(convolutions, are_channels_last, strict=True):
        wanted = torch.channels_last if is_last else torch.contiguous_format
        assert all(x.is_contiguous(memory_format=wanted) for x in tensors)


def test_the_callers_autocast_and_gradients_do_not_reach_a_library(driver):
    model, x = seeded(Residual), randn(2, 3, 20, 24)
    program, expected = torchloom.compile(model, (x,), backend="cuda"), model(x).detach()
    for context in (torch.inference_mode(), torch.autocast("cpu"), torch.enable_grad()):
        with context:
            assert_same(program(x), expected)


def test_a_result_in_another_layout_is_copied(driver, monkeypatch):
    x, convolution = randn(2, 4, 6, 5), torch.convolution
    program = torchloom.compile(F.conv2d, (x, FILTERS), backend="cuda")
    monkeypatch.setattr(torch, "convolution", lambda *given: convolution(*given).contiguous())
    assert_same(program(x, FILTERS), F.conv2d(x, FILTERS))


def test_a_failure_names_the_call_and_leaves_the_program_usable(driver, monkeypatch):
    x, convolution, failures = randn(2, 4, 6, 5), torch.convolution, ["CUDNN_STATUS_INTERNAL_ERROR"]

    def failing(*arguments):
        if failures:
            raise RuntimeError(failures.pop())
        return convolution(*arguments)

    program = torchloom.compile(F.conv2d, (x, FILTERS), backend="cuda")
    monkeypatch.setattr(torch, "convolution", failing)
    call = re.escape("torch.convolution(float32[2, 4, 6, 5], float32[4, 4, 3, 3])")
    with pytest.raises(torchloom.TorchloomError, match=f"{call} failed: CUDNN_STATUS_INTERNAL"):
        program(x, FILTERS)
    assert_same(program(x, FILTERS), F.conv2d(x, FILTERS))


def test_a_librarys_lack_of_memory_is_pytorchs_error_too(driver, monkeypatch):
    def failing(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    program = torchloom.compile(torch.mm, (x := randn(9, 9), randn(9, 9)), backend="cuda")
    monkeypatch.setattr(torch, "matmul", failing)
    with pytest.raises(torch.OutOfMemoryError, match=r"^torch\.matmul\(.*\) failed: CUDA") as kept:
        program(x, x)
    assert isinstance(pickle.loads(pickle.dumps(kept.value)), torchloom.TorchloomError)


def test_attention_gets_no_argument_that_starts_at_an_odd_address(driver, monkeypatch):
    def watched(*tensors, **options):
        assert not any(x.data_ptr() % 16 for x in tensors)
        return attention(*tensors, **options)

    x = randn(73)[1:].view(1, 1, 9, 8)
    program = torchloom.compile(lambda x: attention(*[x.clone()] * 3), (x,), backend="cuda")
    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    for _ in range(2):
        assert_same(program(x.neg_()), attention(x, x, x))


def test_results_are_freed_as_the_call_goes_on(driver, monkeypatch):
    alive, most, matmul = set(), [], torch.matmul

    def watched(*arguments):
        most.append(len(alive))
        alive.add(number := len(most))
        weakref.finalize(result := matmul(*arguments), alive.remove, number)
        return result

    x = randn(9, 9) / 3
    program = torchloom.compile(lambda x: reduce(torch.mm, [x] * 8), (x,), backend="cuda")
    monkeypatch.setattr(torch, "matmul", watched)
    program(x)
    assert (len(most), max(most), alive) == (7, 1, set())


def test_few_calls_are_remembered(driver, monkeypatch):
    made, call = weakref.WeakSet(), external.Call
    monkeypatch.setattr(external, "Call", lambda *given: made.add(new := call(*given)) or new)
    monkeypatch.setattr(external, "_MOST_REMEMBERED", 2)
    program = torchloom.compile(
        lambda x: x @ x.T, (randn(9, 12),), dynamic_shapes=({1: Dim.DYNAMIC},), backend="cuda"
    )
    for x in (randn(9, width) for width in (3, 4, 5, 6, 3)):
        assert_same(program(x), x @ x.T)
    assert 0 < len(made) <= 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"matmul"', '"load"', "must call one of convolution, matmul"),
        ('"matmul" {}', '"matmul" {out = 1}', r"needs 2 tensors, and the options \[\]"),
        ("[array<i64: 0, 1>", "[array<i64: 1, 1>", "needs an order of the axes"),
    ],
)
def test_bad_text_is_refused(old, new, message):
    text = at_level("plans", torch.mm, (randn(9, 9), randn(9, 9)))
    with pytest.raises(torchloom.CompileError, match=message):
        parse_text(text.replace(old, new))
