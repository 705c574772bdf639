"""Classes, containers, random generators and caches: what a model sees and no graph records."""

import collections
import enum
import functools
import pickle
import random
import types
import warnings

import numpy as np
import pytest
import torch
from harness import assert_same, integers, randn
from torch import nn
from torch.export import Dim
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchloom

X, PIXELS = randn(4), integers(3, 12, 16)
MASK = tv_tensors.Mask(integers(12, 16, high=2) * 20)


def compiled(model, *examples, **options):
    return torchloom.compile(model, examples, **{"backend": "interpreter", **options})


def boxes(format="XYXY", canvas_size=(12, 16)):
    return tv_tensors.BoundingBoxes([[1.0, 2, 9, 8]], format=format, canvas_size=canvas_size)


def assert_same_kinds(actual, expected):
    assert_same(actual, expected)
    assert [(type(x), vars(x)) for x in actual] == [(type(x), vars(x)) for x in expected]


def test_a_sample_keeps_its_classes_also_in_a_file(tmp_path):
    transform = v2.Compose([v2.Resize((6, 9)), v2.Pad(1), v2.ConvertBoundingBoxFormat("XYWH")])
    sample = tv_tensors.Image(PIXELS), MASK, boxes()
    (program := torchloom.compile(transform, sample)).save(tmp_path / "m.loom")
    for twin in (program, pickle.loads(pickle.dumps(program)), torchloom.load(tmp_path / "m.loom")):
        assert_same_kinds(twin(*sample), transform(*sample))
        with pytest.raises(torchloom.InputError, match=r"Mask for arg1, .* but got Tensor"):
            twin(sample[0], MASK + 0, boxes())
        with pytest.raises(torchloom.InputError, match=r"XYXY for arg2\.format"):
            twin(*sample[:2], boxes("XYWH"))
        with pytest.raises(torchloom.InputError, match=r"\(12, 16\) for arg2\.canvas_size"):
            twin(*sample[:2], boxes(canvas_size=(9, 9)))
    assert "arg2.canvas_size == (12, 16)" in program.assumptions
    assert "equal to eager" in torchloom.check(v2.Resize((6, 9)), sample)


def test_a_model_may_make_tv_tensors_with_dynamic_metadata():
    def function(x):
        frames = tv_tensors.BoundingBoxes(x[0, :2, :4], format="XYXY", canvas_size=x.shape[1:])
        return v2.ToImage()(x), frames

    program = compiled(function, PIXELS, dynamic_shapes=({1: Dim.DYNAMIC, 2: Dim.DYNAMIC},))
    assert_same_kinds(program(integers(3, 5, 7)), function(integers(3, 5, 7)))


def test_a_plain_example_allows_an_image_only_where_that_changes_nothing():
    resize = v2.Compose([v2.ToImage(), v2.Resize(6)])
    program = compiled(resize, PIXELS)
    assert_same_kinds([program(tv_tensors.Image(PIXELS))], [resize(tv_tensors.Image(PIXELS))])
    with pytest.raises(torchloom.InputError, match="but got Mask"):
        program(tv_tensors.Mask(PIXELS))
    by_class = v2.ToDtype({tv_tensors.Image: torch.float32, "others": None})
    with pytest.raises(torchloom.InputError, match="but got Image"):
        compiled(by_class, PIXELS)(tv_tensors.Image(PIXELS))


def is_mask(x):
    return isinstance(x, tv_tensors.Mask)


def test_classes_count_only_if_the_model_asks():
    plain = MASK + 0
    assert_same(compiled(lambda x: x + 1, plain)(MASK), plain + 1)
    assert_same(compiled(lambda x: x + 1, MASK)(plain), plain + 1)
    with pytest.raises(torchloom.InputError, match="but got Mask"):
        compiled(lambda x: x if is_mask(x) else x + 1, plain)(MASK)


def test_classes_may_be_in_a_table():
    model = nn.Identity()
    model.gains = {tv_tensors.Mask: 1}
    model.forward = lambda x: x * model.gains.get(type(x), 2)
    with pytest.raises(torchloom.InputError, match="but got Mask"):
        compiled(model, MASK + 0)(MASK)


@pytest.mark.parametrize("example", [PIXELS, tv_tensors.Image(PIXELS)])
def test_a_result_follows_the_class_of_the_image(example):
    program = pickle.loads(pickle.dumps(compiled(resize := v2.Resize(6), example)))
    for image in (PIXELS, tv_tensors.Image(PIXELS)):
        assert_same_kinds([program(image)], [resize(image)])


def test_metadata_counts_only_if_it_is_read():
    other = boxes(canvas_size=(9, 9))
    assert_same(compiled(lambda b: b * 2, boxes())(other), other * 2)
    with pytest.raises(torchloom.InputError, match="canvas_size"):
        compiled(lambda b: b * b.canvas_size[0], boxes())(other)
    with pytest.warns(UserWarning, match=r"canvas_size must stay \(12, 16\)"):
        compiled(v2.Pad(1), PIXELS, boxes(), dynamic_shapes=({1: Dim.DYNAMIC}, None))


class Depth(torch.Tensor):
    pass


def test_a_users_subclass_passes_through_ops():
    def function(x):
        return x * 2 if isinstance(x + 1, Depth) else x

    assert_same_kinds(
        [compiled(function, X.as_subclass(Depth))(X.as_subclass(Depth))],
        [(X * 2).as_subclass(Depth)],
    )


class Wrapping(collections.abc.MutableMapping):
    def __init__(self, items):
        self.inner = dict(items)

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


@pytest.mark.parametrize("kind", [collections.UserDict, types.MappingProxyType, Wrapping])
def test_any_mapping_may_be_an_argument_and_a_result(kind):
    result = compiled(lambda d: kind({"y": [-d["x"], 3]}), kind({"x": X}), backend="native")(
        kind({"x": X})
    )
    assert type(result) is kind
    assert_same(dict(result), {"y": [-X, 3]})


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.label = "kept"

    def __getattr__(self, name):
        return self[name]


def test_a_dict_may_raise_key_error_for_an_attribute():
    result = compiled(lambda d: Dotted(y=-d.x), Dotted(x=X), backend="native")(Dotted(x=X))
    assert (type(result), result.label) == (Dotted, "kept")
    assert_same(result.y, -X)


Level = enum.IntEnum("Level", "NEAREST BILINEAR")
Word = enum.StrEnum("Word", "NEAREST BILINEAR")


@pytest.mark.parametrize("kind", [v2.InterpolationMode, Level, Word])
def test_a_member_of_an_enum_is_compiled_in(kind, tmp_path):
    def function(mode, x):
        return mode, -x if mode is kind.NEAREST else x

    program = compiled(function, kind.NEAREST, X, backend="native")
    program.save(tmp_path / "m.loom")
    for each in program, pickle.loads(pickle.dumps(program)), torchloom.load(tmp_path / "m.loom"):
        mode, y = each(kind.NEAREST, X)
        assert mode == kind.NEAREST and torch.equal(y, -X)
        with pytest.raises(torchloom.InputError, match=r"for mode, .* but got .*BILINEAR"):
            each(kind.BILINEAR, X)


def test_an_exported_program_may_take_a_member_of_an_enum():
    class Model(nn.Module):
        def forward(self, mode, x):
            return -x if mode is Level.NEAREST else x

    program = torchloom.compile(torch.export.export(Model(), (Level.NEAREST, X)))
    assert_same(program(Level.NEAREST, X), -X)
    with pytest.raises(torchloom.InputError, match="as when compiling"):
        program(Level.BILINEAR, X)


class Empty(Wrapping):
    def __init__(self):
        super().__init__({})


def test_each_result_is_a_mapping_of_its_own():
    def function(x):
        (result := Empty())["y"] = -x
        return result

    program = compiled(function, X, backend="native")
    results = [program(X), program(2 * X), pickle.loads(pickle.dumps(program))(3 * X)]
    assert_same([result["y"] for result in results], [-X, -2 * X, -3 * X])


def test_a_hugging_face_model():
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    model = ViTModel(ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)).eval()
    program = compiled(model, randn(2, 3, 8, 8), dynamic_shapes=({0: Dim.DYNAMIC},))
    with torch.no_grad():
        assert_same(program(randn(1, 3, 8, 8)), model(randn(1, 3, 8, 8)), tolerance=1e-4)


def test_a_hugging_face_processor(tmp_path):
    from transformers import CLIPImageProcessor

    processor = CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    process, image = functools.partial(processor, return_tensors="pt"), integers(3, 48, 96)
    program = torchloom.compile(process, (image,), dynamic_shapes=({1: Dim.AUTO, 2: Dim.AUTO},))
    assert_same(program(upright := integers(3, 90, 33)).pixel_values, process(upright).pixel_values)
    program.save(tmp_path / "m.loom")
    results = [twin(image) for twin in (program, pickle.loads(pickle.dumps(program)))]
    assert [type(result) for result in results] == [type(process(image))] * 2
    for result in (*results, torchloom.load(tmp_path / "m.loom")(image)):
        assert_same(result.pixel_values, process(image).pixel_values)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
@pytest.mark.parametrize("keys", [list, lambda d: list(d.keys()), lambda d: list({**d}), reversed])
def test_the_order_of_a_dict_counts_if_the_model_iterates(keys, kind):
    def function(batch):
        return torch.cat([batch["in"][key] for key in keys(batch["in"])])

    ordered = {"in": kind(a=X, b=-X)}
    program = compiled(function, ordered)
    assert_same(program(ordered), function(ordered))
    assert program.assumptions == ("list(batch['in']) == ['a', 'b']",)
    with pytest.raises(torchloom.InputError, match=r"keys of batch\['in'\] in the order"):
        program({"in": kind(b=-X, a=X)})


def test_the_order_of_a_dict_is_free_otherwise():
    program = compiled(lambda d: (d["a"] - d.get("b"), d), {"a": X, "b": 2 * X})
    difference, same = program({"b": X, "a": 3 * X})
    assert_same((difference, same), (2 * X, {"a": 3 * X, "b": X}))


def test_a_dict_is_a_plain_one_and_may_be_unpacked():
    def function(d):
        return (lambda a, b: a - b)(**d) if type(d) is dict else -d["a"]

    assert_same(compiled(function, {"a": X, "b": 2 * X})({"b": X, "a": 3 * X}), 2 * X)


OWN, MODERN = random.Random(1), np.random.default_rng(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * random.random(),
        lambda x: -x if random.random() < 1e-6 else x,
        lambda x: -x if random.random() > 1 - 1e-6 else x,
        lambda x: x.roll(random.randint(0, 3)),
        lambda x: x * random.gauss(0, 1),
        lambda x: x * OWN.random(),
        lambda x: -x if 0.32 < random.random() < 0.5 else x,
        lambda x: x * random.choice([1, 1, 2]),
        lambda x: x * np.random.RandomState().rand(),
        lambda x: -x if np.random.rand() < 1e-6 else x,
        lambda x: x + torch.from_numpy(np.random.randn(4)),
        lambda x: x * MODERN.random(),
        lambda x: x * np.random.default_rng().random(),
    ],
)
def test_draws_that_change_the_program_are_refused(function):
    states = random.getstate(), np.random.get_state()[1].tolist()
    line = function.__code__.co_firstlineno
    with pytest.raises(torchloom.CompileError, match=f"py:{line}: .*random numbers from Python"):
        compiled(function, X)
    assert states == (random.getstate(), np.random.get_state()[1].tolist())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if random.random() < 0 else -x,
        lambda x: -x if np.random.uniform(0, 1) >= 0 else x,
        lambda x: x * np.random.default_rng(0).random(),
        lambda x: x * np.random.RandomState(0).rand(),
        lambda x: (lambda generator: x * generator.random())(random.Random(0)),
    ],
)
def test_draws_that_change_nothing_are_compiled(function):
    assert_same(compiled(function, X)(X), function(X))


@pytest.mark.parametrize(
    "transform",
    [v2.RandomHorizontalFlip(), v2.RandomCrop(4), v2.RandomResizedCrop(4), v2.ColorJitter(0.2)],
)
def test_random_transforms_are_blamed_on_randomness(transform):
    with pytest.raises(torchloom.CompileError, match="random numbers") as caught:
        compiled(transform, PIXELS)
    assert "input" not in str(caught.value)


TABLES, TABLE = {}, None


@functools.lru_cache
def memoized(length):
    return torch.arange(float(length))


def in_a_global(x):
    global TABLE
    if TABLE is None:
        TABLE = torch.arange(4.0)
    return x + TABLE


def in_a_closure():
    table = None

    def function(x):
        nonlocal table
        table = torch.arange(4.0) if table is None else table
        return x + table

    return function


class Caching(nn.Module):
    shared = None

    def __init__(self):
        super().__init__()
        self.length, self.tables, self.helper = 0, [], types.SimpleNamespace(table=None)

    def forward(self, x):
        if self.length != len(x):
            self.length, self.table = len(x), torch.arange(4.0)
            self.tables.append(self.table * 2)
        if self.helper.table is None:
            self.helper.table = torch.ones(4)
        if Caching.shared is None:
            Caching.shared = torch.ones(4)
        return x + self.table + self.tables[-1] + self.helper.table + self.shared


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(Caching()),
        lambda x: x + memoized(len(x)),
        lambda x: x + TABLES.setdefault(len(x), torch.arange(4.0)),
        in_a_global,
        in_a_closure(),
    ],
)
def test_caches_stay_as_they_were(model):
    result = compiled(model, X)(X)
    assert type(model(X)) is torch.Tensor
    assert_same(result, model(X))


class Slotted:
    __slots__ = ("table",)


def test_other_kinds_of_cache_stay_as_they_were(tmp_path, monkeypatch):
    (tmp_path / "lazy_table.py").write_text("import torch\nTABLE = torch.arange(4.0)\n")
    monkeypatch.syspath_prepend(tmp_path)
    recent, slotted = collections.deque(maxlen=2), Slotted()
    used, grids = collections.OrderedDict(a=1, b=2), {}

    def function(x):
        from lazy_table import TABLE

        recent.append(x)
        slotted.table = used["c"] = x + TABLE
        used.move_to_end("a")
        return grids.setdefault(4, Wrapping({"table": TABLE}))["table"] + x

    result = compiled(function, X)(X)
    assert (list(recent), list(used), grids, hasattr(slotted, "table")) == (
        [],
        ["a", "b"],
        {},
        False,
    )
    assert_same(result, function(X))


def test_a_failed_compile_leaves_the_model_as_it_was():
    model = nn.Sequential(Caching(), nn.Linear(3, 3))
    with pytest.raises(torchloom.CompileError):
        compiled(model, X)
    assert (model[0].length, model[0].tables, hasattr(model[0], "table")) == (0, [], False)


def test_a_lost_gradient_gives_one_warning():
    program, x = compiled(lambda x: x * 2, X), X.clone().requires_grad_()
    with warnings.catch_warnings(record=True, action="always") as caught:
        with torch.no_grad():
            program(x)
        assert not caught
        program(x), program(x)
    assert [(w.filename, str(w.message)[:21]) for w in caught] == [
        (__file__, "x requires a gradient")
    ]


def test_a_traced_function_is_compiled_as_it_runs():
    gain = 2
    traced = torch.jit.trace(lambda x: x * gain, X)
    gain = 3
    assert_same(compiled(traced, X)(X), X * 2)
