"""What `accelerate` gives is used as the original is."""

import copy
import functools
import gc
import inspect
import pickle
import random
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchloom
from torchloom.deferred import evaluation, record
from torchloom.deferred.buffers import Buffer
from torchloom.deferred.ledger import Ledger


def image(height=200, width=300, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, 256, (3, height, width), dtype=torch.uint8, generator=generator)


def normalized(x, mean=0.5):
    """Scales and centres."""
    return (x.float() / 255 - mean) * 4


@torchloom.accelerate
def decorated(x):
    return normalized(x)


@pytest.fixture
def never_paused(monkeypatch):
    """These images are too small to gain, so their later calls would run in eager."""
    monkeypatch.setattr(Ledger, "pauses", lambda self: False)


def programs_of(fast):
    found = re.search(r"Compiled programs: (\d+)", fast.report())
    return int(found[1]) if found else 0


def test_sizes_and_numbers_make_no_new_program(never_paused):
    fast = torchloom.accelerate(normalized)
    for n in range(20):
        x, mean = image(120 + 7 * n, 400 - 9 * n), 0.1 + n / 50
        assert torch.equal(fast(x, mean=mean), normalized(x, mean))
    assert programs_of(fast) == 1


def test_generators_are_left_as_eager_leaves_them():
    def noisy(x):
        gain, shift = random.uniform(0.5, 2), np.random.rand()
        return normalized(x) * gain + shift + torch.randn(x.shape) * torch.rand(())

    def run(fn):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(3)
        return fn(image()).tolist(), torch.rand(3).tolist(), random.random(), np.random.rand()

    assert run(fast := torchloom.accelerate(noisy)) == run(noisy)
    assert programs_of(fast)


def test_side_effects_happen_in_order():
    def fn(x, seen):
        seen["before"] = normalized(x)
        x[0] = 7
        x.add_(1)
        seen["view"] = (y := normalized(x))[1]
        return y.mul_(2)

    (x, seen), (own, expected) = (image(), {}), (image(), {})
    result = torchloom.accelerate(fn)(x, seen)
    torch.testing.assert_close(
        (result, x, seen), (fn(own, expected), own, expected), rtol=0, atol=0
    )
    result.zero_()
    assert not seen["view"].any()


def test_an_exception_is_eagers_and_leaves_finished_tensors_behind():
    kept = []

    def fn(x):
        kept.append(normalized(x))
        return kept[-1] + torch.ones(7)

    fast = torchloom.accelerate(fn)
    for each in (fast, fn):
        with pytest.raises(RuntimeError, match=r"size of tensor a \(300\) must match .* \(7\)"):
            each(image())
    assert vars(kept[0]) == {}
    assert torch.equal(*kept)
    assert fast(image(5000, 7)).shape == (3, 5000, 7)


def test_a_function_keeps_its_name_and_signature():
    fast = torchloom.accelerate(normalized)
    assert (fast.__name__, fast.__doc__) == ("normalized", "Scales and centres.")
    assert inspect.signature(fast) == inspect.signature(normalized)
    assert torchloom.accelerate(fast).__wrapped__ is normalized


def test_attributes_are_the_originals():
    steps = torch.nn.Sequential(v2.Resize(100), v2.ToDtype(torch.float32, scale=True))
    fast = torchloom.accelerate(steps)
    assert isinstance(fast, torch.nn.Sequential)
    assert (len(fast), fast[0], list(fast)) == (2, steps[0], list(steps))
    fast.label = "small"
    assert steps.label == "small"
    with pytest.raises(AttributeError, match="'Sequential' object has no attribute 'absent'"):
        _ = fast.absent


def test_a_method_that_returns_its_object_keeps_the_acceleration():
    fast = torchloom.accelerate(v2.Resize(100))
    assert fast.eval().to("cpu") is fast
    assert not fast.__wrapped__.training


def test_it_can_be_part_of_a_module_or_of_another():
    resize, x = v2.Resize((100, 100)), image()
    for outer in (torch.nn.Sequential(torchloom.accelerate(resize)), v2.Compose([decorated])):
        assert torch.equal(torchloom.accelerate(outer)(x), outer(x))
    assert torch.equal(torchloom.compile(decorated, (x,))(x), normalized(x))


def test_it_decorates_a_method():
    class Dataset:
        mean = 0.25

        @torchloom.accelerate
        @functools.cache  # noqa: B019
        def cached(self):
            return self.mean

        @torchloom.accelerate
        def __getitem__(self, index):
            return normalized(image(seed=index), self.mean)

    assert torch.equal(Dataset()[4], normalized(image(seed=4), 0.25))
    assert programs_of(Dataset.__getitem__) == 1
    assert Dataset().cached() == 0.25


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_accelerated_too(clone):
    for fast in (torchloom.accelerate(v2.Resize(100), threads=1), decorated):
        expected, again = fast(image()), clone(fast)
        assert torch.equal(again(image()), expected)
        assert programs_of(again) == 1


def test_a_shallow_copy_has_attributes_of_its_own():
    training = torchloom.accelerate(v2.Compose([v2.RandomCrop(99), v2.Resize(50)]))
    validation = copy.copy(training)
    validation.transforms = validation.transforms[1:]
    assert (len(training.transforms), len(validation.transforms)) == (2, 1)
    assert validation.report() == "No calls yet."


def test_a_model_that_holds_it_can_be_compiled_and_pickled():
    fast, x = torchloom.accelerate(v1.Normalize([0.5], [0.25])), image() / 255
    model, expected = torch.nn.Sequential(fast, torch.nn.ReLU()), ((x - 0.5) / 0.25).relu()
    assert torch.equal(torch.compile(model, backend="eager")(x), expected)
    assert torch.equal(pickle.loads(pickle.dumps(fast.forward))(x).relu(), expected)


def test_torchscript_compiles_the_original():
    fast, x = torchloom.accelerate(v1.Normalize([0.5], [0.25])), image() / 255
    assert torch.equal(torch.jit.script(torch.nn.Sequential(fast))(x), (x - 0.5) / 0.25)


def test_a_function_that_was_looked_up_during_a_call_can_be_pickled():
    found = torchloom.accelerate(lambda: v1.functional.to_tensor)()
    assert pickle.loads(pickle.dumps(found)) is v1.functional.to_tensor


def test_the_return_type_of_tv_tensors_is_followed():
    def grey(x):
        return v2.functional.rgb_to_grayscale(tv_tensors.Image(x.float()))

    for kind in ("Tensor", "TVTensor"):
        with tv_tensors.set_return_type(kind):
            assert type(torchloom.accelerate(grey)(image())) is type(grey(image()))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_resize_follows_the_kernel_that_eager_picks_for_its_threads(threads):
    resize, before = v1.Resize((300, 450), antialias=False), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for x in (image(), image().permute(1, 2, 0).contiguous().permute(2, 0, 1)):
            assert torch.equal(torchloom.accelerate(resize)(x), resize(x))
    finally:
        torch.set_num_threads(before)


def test_small_pictures_do_not_keep_their_large_sources(monkeypatch):
    def shrink_all():
        small = [Image.new("RGB", (400, 300), n).resize((40, 40)) for n in range(30)]
        held = [x for x in gc.get_objects() if type(x) is Buffer and x.layout.numel == 360_000]
        return small, len(held)

    monkeypatch.setattr(record, "_MOST_COPIED_BYTES", 1_000_000)
    small, held = torchloom.accelerate(shrink_all)()
    assert small == shrink_all()[0]
    assert 1 <= held <= 3


def test_bad_arguments_are_named():
    with pytest.raises(torchloom.CompileError, match="needs a callable, but got a list"):
        torchloom.accelerate([v2.Resize(100)])
    with pytest.raises(torchloom.CompileError, match="threads"):
        torchloom.accelerate(normalized, threads=0)


def test_the_report_says_what_ran_in_eager_and_why():
    def fn(x):
        return normalized(torch.fft.fft2(normalized(x)).abs()).half().sin()

    fast = torchloom.accelerate(fn)
    assert fast.report() == "No calls yet."
    assert torch.equal(fast(image()), fn(image()))
    assert re.search(r"ms +1 x  uint8 -> to_copy, div, sub, mul -> float32", fast.report())
    assert re.search(r"ms +1 x  fft_fft2: it has no rule", fast.report())


def test_small_work_stops_being_watched_until_large_work_comes():
    fast = torchloom.accelerate(normalized)
    for _ in range(50):
        assert torch.equal(fast(image(8, 8)), normalized(image(8, 8)))
    assert "42 x  the whole call: it has too little to gain" in fast.report()
    for _ in range(50):
        fast(image(1000, 1000))
    assert programs_of(fast) == 1
    assert "64 x  the whole call" in fast.report()


def test_programs_beyond_the_bound_run_in_eager(monkeypatch):
    monkeypatch.setattr(evaluation, "MOST_PROGRAMS", 2)
    fast = torchloom.accelerate(lambda x, name: getattr(normalized(x), name)())
    for name in ("abs", "neg", "floor", "ceil", "abs"):
        assert torch.equal(fast(image(), name), getattr(normalized(image()), name)())
    assert programs_of(fast) == 2
    assert "there are 2 programs already" in fast.report()


def test_the_orders_of_color_jitter_share_their_programs(never_paused):
    fast = torchloom.accelerate(v2.ColorJitter(0.4, 0.4, 0.4, 0.1))
    for seed in range(100):
        torch.manual_seed(seed)
        fast(image(150 + seed, 200))
    assert 4 <= programs_of(fast) <= 8


def test_a_long_loop_is_computed_as_it_goes():
    def smoothed(x):
        x = x.float()
        for _ in range(1500):
            x = x * 0.5 + 1
        return x

    fast = torchloom.accelerate(smoothed)
    assert torch.equal(fast(image(110, 110)), smoothed(image(110, 110)))
    assert programs_of(fast) <= 4


@pytest.mark.parametrize("finish", [torch.Tensor.byte, torch.round, lambda x: x > 127.5])
def test_a_resize_whose_last_bit_matters_sums_as_eager_does(finish):
    def fn(x):
        x = F.interpolate(x[None].float(), (150, 200), mode="bilinear", antialias=True)
        return x / 255, finish(F.pad(x, (3, 3)) * 1)

    torch.testing.assert_close(torchloom.accelerate(fn)(image()), fn(image()), rtol=0, atol=0)


def thumbnails(images):
    small = [F.interpolate(x[None], (96, 96), mode="bilinear", antialias=True) for x in images]
    return torch.cat([normalized(x) for x in small])


def test_a_list_of_images_is_spread_over_the_threads(monkeypatch):
    pools, pool = [], evaluation._pool
    monkeypatch.setattr(evaluation, "_pool", lambda *args: pools.append(args[1]) or pool(*args))
    fast = torchloom.accelerate(thumbnails, threads=2)
    for count in (2, 5, 9):
        images = [image(150 + 20 * n, 330 - 15 * n, n) for n in range(count)]
        assert torch.equal(fast(images), thumbnails(images))
    assert pools == [2, 2, 2]
    assert programs_of(fast) == 2


def test_several_threads_may_call_it(never_paused):
    transform = v2.Compose([v2.Resize(96), v2.CenterCrop(96), v2.ToDtype(torch.float32, True)])
    images, fast = [image(120 + n, 300 - n, n) for n in range(100)], torchloom.accelerate(transform)
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(fast, images), map(transform, images)))


def test_a_call_keeps_nothing_alive():
    fast, x = torchloom.accelerate(lambda x: (y := normalized(x), y[0])), image()
    fast(x)
    gc.disable()
    try:
        references = [weakref.ref(y) for y in (x, *fast(x))]
        del x
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
