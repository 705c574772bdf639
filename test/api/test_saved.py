"""Saving, loading and pickling programs."""

import collections
import dataclasses
import json
import os
import pickle
import random
import subprocess
import sys
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, assert_same, integers, randn
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchloom
from torchloom.base import target

VERSION_1 = Path(__file__).parent / "inputs" / "version_1.loom"
VERSION_2 = VERSION_1.with_name("version_2.loom")
VERSION_3 = VERSION_1.with_name("version_3.loom")
FILTERS = torch.arange(16 * 144.0).view(16, 16, 3, 3).sin()
WEIGHT = torch.arange(108.0).view(4, 3, 3, 3).sin()

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor


torch.export.register_dataclass(Scores, serialized_type_name="test_saved.Scores")


def in_version_1(image, gain):
    """What `VERSION_1` holds, for any height and width. That file is never written anew."""
    small = F.interpolate(image, (6, 7), mode="bicubic", antialias=True)
    return {"features": F.conv2d(small, WEIGHT) * gain, "pooled": [F.max_pool2d(image, 2), None]}


def rewritten(source, path, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        change(manifest := json.loads(old.read("manifest.json")))
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "manifest.json" else old.read(name))
    return path


def assert_is_version_1(program):
    for x in (randn(1, 3, 9, 11), randn(1, 3, 40, 23)):
        assert_same(program(x, gain=0.5), in_version_1(x, 0.5))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, examples = tmp_path_factory.mktemp("saved") / "größe 1.loom", (randn(1, 3, 9, 9), 0.5)
    torchloom.compile(in_version_1, examples, dynamic_shapes=(ANY_SIZE, None)).save(path)
    return path


@pytest.mark.filterwarnings("ignore:.*compiling it anew")
@pytest.mark.parametrize("backend", ["native", "interpreter"])
def test_a_version_1_file_opens(backend):
    assert_is_version_1(torchloom.load(VERSION_1, backend=backend))


@pytest.mark.filterwarnings("ignore:.*compiling it anew")
def test_a_version_1_pickle_opens():
    assert_is_version_1(pickle.loads(VERSION_1.with_suffix(".pickle").read_bytes()))


@pytest.mark.filterwarnings("ignore:.*compiling it anew")
@pytest.mark.parametrize("backend", ["native", "interpreter"])
def test_a_version_1_file_of_loom_ops_opens(backend):
    """It was compiled from linalg text that has each kind of axis and of convolution."""
    program = torchloom.load(VERSION_1.with_name("version_1_of_loom_ops.loom"), backend=backend)
    image = integers(1, 3, 9, 11)
    small = F.interpolate(image, (6, 7), mode="bilinear", antialias=True).float()
    large = F.interpolate(F.avg_pool2d(small, 2), (7, 8))
    assert_same(program(image), F.conv2d(F.conv2d(large, WEIGHT[:3, :1], groups=3), WEIGHT))


def in_version_2(sample):
    """What `VERSION_2` holds, for any height of the image. That file is never written anew."""
    image, flipped = sample["image"].clone(), v2.functional.horizontal_flip(sample["boxes"])
    image.reshape(-1)[0] = 7
    return collections.UserDict(
        keys=list(sample), image=image if image.shape[1] > 2 else -image, boxes=flipped
    )


def sample_of_version_2(height):
    boxes = tv_tensors.BoundingBoxes([[1.0, 2, 3, 4]], format="XYXY", canvas_size=(9, 5))
    return {"image": randn(3, height, 5), "boxes": boxes}


@pytest.mark.filterwarnings("ignore:.*compiling it anew")
@pytest.mark.parametrize("backend", ["native", "interpreter"])
def test_a_version_2_file_opens(backend):
    program, sample = torchloom.load(VERSION_2, backend=backend), sample_of_version_2(4)
    result, expected = program(sample), in_version_2(sample)
    assert_same(dict(result), dict(expected))
    assert vars(result["boxes"]) == vars(expected["boxes"])
    assert {
        "list(sample) == ['image', 'boxes']",
        "sample['boxes'].canvas_size == (9, 5)",
        "sample['image'] lies in memory as its example did",
    } < set(program.assumptions)
    with pytest.raises(torchloom.InputError, match=r"size\(1\) > 2"):
        program(sample_of_version_2(2))


def in_version_3(image):
    """What `VERSION_3` and its pickle hold, for any size. They are never written anew."""
    sums = F.conv2d(image, FILTERS, padding=1)
    return F.batch_norm(sums, FILTERS[:, 0, 0, 0], FILTERS[:, 0, 0, 1] + 2)


@pytest.mark.filterwarnings("ignore:.*compiling it anew")
@pytest.mark.parametrize("way", ["native", "interpreter", "pickle"])
def test_a_version_3_file_opens(way):
    """Its code is for any x86-64, and prepares its weights."""
    if way == "pickle":
        program = pickle.loads(VERSION_3.with_suffix(".pickle").read_bytes())
    else:
        program = torchloom.load(VERSION_3, backend=way)
    for x in (randn(1, 16, 9, 11), randn(1, 16, 2, 23)):
        assert_same(program(x), in_version_3(x))


@pytest.mark.filterwarnings("ignore:.*compiling it anew")
@pytest.mark.parametrize("backend", ["native", "interpreter"])
def test_a_version_3_file_with_small_data_opens(backend):
    """It holds the same program, with its small data in one member. It is never written anew."""
    program = torchloom.load(VERSION_3.with_name("version_3_with_small_data.loom"), backend=backend)
    assert_same(program(x := randn(1, 16, 9, 11)), in_version_3(x))


def test_a_file_brings_its_thread_pool_unless_that_is_another_releases(saved):
    run = f"torchloom.load({str(saved)!r})(numpy.ones((1, 3, 8, 8), 'f'), 0.5); print('ran')"
    setup = (
        "from torchloom.runtime import threads; threads.compile_object = lambda *_: sys.exit('new')"
    )
    assert without_the_compiler(f"{setup}; {run}") == "ran\n"
    changed = "old = threads.pool_source; threads.pool_source = lambda target: old(target) + ';'"
    assert without_the_compiler(f"{setup}; {changed}; {run}") == "new\n"


@pytest.mark.filterwarnings("ignore:.*compiling it anew")
def test_a_version_1_file_has_assumptions():
    assert torchloom.load(VERSION_1).assumptions == ("gain == 0.5",)
    # It holds `x + 1 if x.shape[0] > 4 else x`, and is never written anew.
    program = torchloom.load(VERSION_1.with_name("version_1_with_a_branch.loom"))
    assert program.assumptions == ("x.size(0) must be at least 5, at branch.py:2",)
    assert_same(program(torch.ones(5)), torch.full((5,), 2.0))


def test_saving_again_gives_the_same_file(saved, tmp_path):
    program = torchloom.load(saved)
    assert_is_version_1(program)
    program.save(tmp_path / "again.loom")
    assert (tmp_path / "again.loom").read_bytes() == saved.read_bytes()


def without_the_compiler(code):
    """Runs `code` as in the smallest install."""
    missing = dict.fromkeys(["torch", "xdsl", "platformdirs", "PIL"])
    script = f"import sys; sys.modules.update({missing})\nimport numpy, torchloom\n{code}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    return done.stdout + done.stderr


def test_loading_and_running_need_neither_torch_nor_xdsl(saved):
    run = "(numpy.ones((1, 3, 8, 10), 'f'), 0.5)['pooled'][0]"
    assert without_the_compiler(f"print(torchloom.load({str(saved)!r}){run}.sum())") == "60.0\n"


def test_code_for_a_newer_processor_is_compiled_anew_or_refused(saved, tmp_path):
    path = rewritten(saved, tmp_path / "m.loom", lambda m: m["code"]["features"].append("avx99"))
    with pytest.warns(UserWarning, match="needs avx99, which this processor lacks; compiling"):
        assert_is_version_1(torchloom.load(path))
    refusal = without_the_compiler(f"torchloom.load({str(path)!r})")
    assert "needs avx99, which this processor lacks; compiling it anew needs xdsl" in refusal


def test_the_features_of_each_level_include_the_ones_before():
    levels = [t.features for t in target.TARGETS.values() if t.is_x86 and not t.has_byte_dot]
    assert all(a < b for a, b in zip(levels, levels[1:]))  # noqa: RUF007
    assert not target.host().is_x86 or levels[-1] <= set(target.llvm.get_host_cpu_features())


def containers(x, options):
    return Pair(x - options["by"], x.max(0)), Scores(x * 2), collections.OrderedDict({3: -0.0})


@pytest.mark.parametrize("backend", ["native", "interpreter"])
def test_containers_survive(tmp_path, backend):
    args = (randn(3, 4), {"by": float("inf"), "mode": "é"})
    program, expected = torchloom.compile(containers, args, backend=backend), containers(*args)
    assert_same(pickle.loads(pickle.dumps(program))(*args), expected)
    program.save(tmp_path / "m.loom")
    loaded = pickle.loads(pickle.dumps(torchloom.load(tmp_path / "m.loom")))
    pair, scores, rest = pickle.loads(pickle.dumps(loaded(*args)))
    assert_same([pair.high.indices, scores.logits], [expected[0].high.indices, expected[1].logits])
    assert repr(rest) == repr(expected[2])
    with pytest.raises(torchloom.InputError, match="expected 'é'"):
        loaded(args[0], {"by": float("inf"), "mode": "e"})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.uint8], ids=str)
def test_weights_come_back_bit_for_bit(tmp_path, dtype):
    weight, x = (randn(5, 40).abs() * 99 // 50).to(dtype), torch.arange(5)
    torchloom.compile(lambda x: weight[x], (x,)).save(tmp_path / "m.loom")
    assert torch.equal(torchloom.load(tmp_path / "m.loom", backend="interpreter")(x), weight)


def test_a_failed_save_leaves_the_old_file(saved, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "m.loom").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(torchloom.TorchloomError, match=r"m\.loom.*No space left"):
        torchloom.load(saved).save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_saving_keeps_a_files_rights_and_writes_through_a_pipe(saved, tmp_path):
    program = torchloom.load(saved)
    (private := tmp_path / "m.loom").touch(0o600)
    program.save(private)
    assert private.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as reader:
        received = reader.submit(pipe.read_bytes)
        program.save(pipe)
    private.write_bytes(received.result())
    assert_is_version_1(torchloom.load(private))


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: b"version https://git-lfs", "not a saved torchloom program"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: flipped(data, len(data) // 2), "damaged"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(saved, tmp_path, spoil, cause):
    (path := tmp_path / "bad.loom").write_bytes(spoil(saved.read_bytes()))
    with pytest.raises(torchloom.LoadError, match=rf"bad\.loom: error: .*{cause}"):
        torchloom.load(path)


def test_a_newer_or_missing_file(saved, tmp_path):
    with pytest.raises(torchloom.LoadError, match=r"new\.loom.*version 4, newer.*upgrade"):
        torchloom.load(rewritten(saved, tmp_path / "new.loom", lambda m: m.update(version=4)))
    with pytest.raises(torchloom.LoadError, match=r"none\.loom.*No such file"):
        torchloom.load(tmp_path / "none.loom")


def test_any_damage_is_refused_or_harmless(saved, tmp_path):
    rng, data, path = random.Random(0), saved.read_bytes(), tmp_path / "m.loom"
    x = np.ones((1, 3, 8, 8), np.float32)
    expected = torchloom.load(saved)(x, 0.5)["features"]
    for at in [
        *rng.sample(range(len(data)), 40),
        *rng.sample(range(len(data) - 600, len(data)), 60),
    ]:
        path.write_bytes(flipped(data, at))
        try:
            assert np.array_equal(torchloom.load(path)(x, 0.5)["features"], expected)
        except torchloom.LoadError as error:
            assert "m.loom" in str(error)


def test_no_manifest_gives_more_than_an_error_of_ours(saved, tmp_path, monkeypatch):
    def mutate(node):
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.75:
            return mutate(node[key])
        node[key] = rng.choice(
            [None, -1, 7, 2**70, 0.5, "", "x", [], [[]], {}, {"tensor": 9}, True]
        )
        if rng.random() < 0.2:
            del node[key]

    monkeypatch.setitem(sys.modules, "torchloom.driver.compilation", None)  # to be quick
    rng, refused = random.Random(0), 0
    for _ in range(150 * int(os.environ.get("TORCHLOOM_EXAMPLES", 1))):
        try:
            with warnings.catch_warnings(action="ignore"):
                program = torchloom.load(rewritten(saved, tmp_path / "m.loom", mutate))
            program(np.ones((1, 3, 8, 8), np.float32), 0.5)
        except torchloom.TorchloomError:
            refused += 1
    assert refused > 100
