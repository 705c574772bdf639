"""`accelerate` on tensors that are on a GPU. The reference is eager on that GPU."""

import math
import threading
from functools import partial

import devices
import pytest
import torch
import torch.nn.functional as F
from eager_checks import assert_as_eager, eager_ops_in, programs_in
from harness import integers, randn
from rule_calls import FAMILIES
from rule_checks import compare, replayed
from test_rules import prepared, samples
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchloom
from torchloom.deferred import evaluation

pytestmark = pytest.mark.usefixtures("gpu")

BYTES, FLOATS = integers(3, 104, 112), randn(1, 3, 104, 112)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ODD_FLOATS = [math.nan, math.inf, -math.inf, 3e9, -3e9, 1e19, -1e19, 300.7, -1.5]


def on_gpu(*tensors):
    return [lambda: tuple(x.cuda() for x in tensors)]


def shifted(x):
    return x * 2 + 1


@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_calls(family):
    with replayed():
        for call in FAMILIES[family]:
            for sample in samples(call):
                if not fits_the_device(call, *sample):
                    continue
                try:
                    compare(*prepared(call, *sample, "cuda"), lambda n, call=call: call.is_exact)
                except Exception as error:
                    error.add_note(f"In {call.text}, with {sample}")
                    raise


def fits_the_device(call, *sample):
    """What fails on the CPU may be a device-side assertion, after which no test could run."""
    fast, make_inputs = prepared(call, *sample)
    return not isinstance(fast.__wrapped__(*make_inputs()), Exception)


COMPILED = {
    "normalize": (
        v2.Compose(
            [
                *(v2.RandomCrop(100), v2.RandomHorizontalFlip(1)),
                *(v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)),
            ]
        ),
        BYTES.repeat(2, 1, 1, 1),
    ),
    "colours": (v2.ColorJitter(0.4, 0.4, 0.4, 0.1), BYTES),
    "v1": (v1.Compose([v1.ConvertImageDtype(torch.float32), v1.Normalize(MEAN, STD)]), BYTES),
    "an image": (v2.RandomSolarize(100, 1), tv_tensors.Image(BYTES)),
    "divided": (lambda x: (x / 255 * 255).byte() + (x.float().div_(7) * 49).byte(), BYTES),
    "a mean": (lambda x: (x.float().mean((1, 2), True) * 1e7).long() + x, BYTES),
    "a resize": (lambda x: F.interpolate(x, (70, 131), mode="bilinear") * 2 - 1, FLOATS),
    "nearest": (lambda x: F.interpolate(x[None], (170, 91)) + 1, BYTES),
    "a pool": (lambda x: (F.avg_pool2d(x, 3) * 1e6).int(), FLOATS),
    "a number on the CPU": (lambda x: x * torch.rand(()) + torch.tensor(2), FLOATS),
    "a factory": (
        lambda x: torch.full(x.shape, 3.0, device="cuda") * x + (x + 1).new_ones(1),
        FLOATS,
    ),
    "no move": (lambda x: shifted(x).cuda().to("cuda") - 1, FLOATS),
    "a lookup": (lambda x: (x + 1)[[2, 0, 1]] * 2, BYTES),
    "a draw": (lambda x: (y := shifted(x)) + torch.randn_like(y), FLOATS),
    "a batch": (lambda x: torch.stack([shifted(x[0]), shifted(x[0].flip(-1))]), FLOATS),
}


@pytest.mark.parametrize("name", COMPILED)
def test_compiled(name):
    function, x = COMPILED[name]
    report = assert_as_eager(function, on_gpu(x), compiles=True, threads=2)
    assert not eager_ops_in(report), report


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_floats_that_no_integer_holds(dtype):
    x = FLOATS.clone()
    x.view(-1)[: len(ODD_FLOATS)] = torch.tensor(ODD_FLOATS)
    assert_as_eager(lambda x: (x * 1.5).to(dtype), on_gpu(x))


IN_EAGER = {
    "two devices": lambda x: shifted(shifted(x.float()).cpu()).to("cuda") + 1,
    "its kernel on a GPU": v2.Resize((50, 60)),
    "the last bits of a resize": v2.Resize((50, 60), antialias=False),
    "rounds in its own way": lambda x: x.float() // 0.1,
}


@pytest.mark.parametrize("reason", IN_EAGER)
def test_what_is_left_to_eager(reason):
    assert reason in assert_as_eager(IN_EAGER[reason], on_gpu(BYTES))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate((x + 1)[None], (50, 60), mode="bilinear"),
        lambda x: (x + 1) + BYTES,
        lambda x: torch.cat([x + 1, BYTES + 1]),
        lambda x: (x + 1).numpy(),
    ],
)
def test_errors_are_eagers(function):
    with replayed():
        fast = torchloom.accelerate(function)
        with pytest.raises((RuntimeError, TypeError)) as theirs:
            function(BYTES.cuda())
        with pytest.raises(theirs.type) as ours:
            fast(BYTES.cuda())
    assert str(ours.value) == str(theirs.value)


def test_the_same_ops_on_both_devices_are_two_programs():
    report = assert_as_eager(lambda x: (shifted(x), shifted(FLOATS)), on_gpu(FLOATS))
    assert len(programs_in(report)) == 2


@pytest.mark.parametrize("is_on", [True, False])
def test_autocast(is_on):
    def function(x):
        with torch.autocast("cuda", enabled=is_on):
            y = shifted(x)
            return y, y.half().exp(), y[0, 0] @ y[0, 1].T

    assert_as_eager(function, on_gpu(FLOATS), compiles=True)


@pytest.fixture
def streams(monkeypatch):
    """The current one, for each segment that is computed."""
    streams, run = [], evaluation.Evaluator._run

    def noted(*args):
        streams.append(torch.cuda.current_stream())
        run(*args)

    monkeypatch.setattr(evaluation.Evaluator, "_run", noted)
    return streams


def test_work_is_queued_before_another_stream_waits_for_it(streams):
    x, home, side = FLOATS.cuda(), torch.cuda.current_stream(), torch.cuda.Stream()

    def function(x):
        y = shifted(x)
        side.wait_stream(home)
        queued = len(streams)
        with torch.cuda.stream(side):
            z = shifted(y)
        home.wait_stream(side)
        return z, queued

    result, queued = torchloom.accelerate(function)(x)
    assert (queued, streams) == (1, [home])
    assert torch.equal(result, shifted(shifted(x)))


def test_work_stays_on_the_stream_of_its_call(streams):
    x, side, found = FLOATS.cuda(), torch.cuda.Stream(), []

    def function(x):
        with torch.cuda.stream(side):
            y, z = shifted(x), shifted(x)
        thread = threading.Thread(target=lambda: found.append(y.tolist()))
        thread.start()
        thread.join()
        return z

    torch.cuda.synchronize()
    result = torchloom.accelerate(function)(x)
    torch.cuda.synchronize()
    assert streams == [side, side]
    assert found[0] == result.tolist() == shifted(x).tolist()


@pytest.mark.parametrize("is_warm", [True, False])
def test_a_cuda_graph(is_warm):
    function = shifted if is_warm else partial(torch.sub, other=2.5)
    fast, x = torchloom.accelerate(function), FLOATS.cuda()
    for _ in range(12 * is_warm):  # enough for a pause
        fast(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
    if devices.chosen == "cuda":
        x += 1
    graph.replay()
    assert torch.equal(y, function(x))
    assert ("9 x  float32 ->" if is_warm else "is being captured") in fast.report()
