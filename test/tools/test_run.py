"""`torchloom run`: arrays, several arguments and results, folders, and what it must not do."""

import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from model_files import export, passing
from PIL import Image

import torchloom
from torchloom.tools import models

X = np.arange(6, dtype=np.float32).reshape(2, 3)
PHOTO = np.random.default_rng(0).integers(0, 256, (6, 7, 3), np.uint8)


class Nested(torch.nn.Module):
    def forward(self, pair, scale, *, bias):
        return {"sum": pair[0] * scale + bias, "../file": [pair[1] > 2], "nothing": None}


def files_below(folder):
    return sorted(str(p.relative_to(folder)) for p in Path(folder).rglob("*") if p.is_file())


@pytest.mark.parametrize("backend", ["native", "interpreter"])
def test_nested_arguments_and_results_go_by_name(command, backend):
    pair = [torch.ones(2, 3), torch.ones(2, 3)]
    export(Nested(), pair, 3, kwargs={"bias": torch.ones(3)})
    np.savez("pair.npz", **{"pair[1]": X, "pair[0]": -X})
    np.save("bias.npy", X[1])
    line = f"run m.pt2 bias=bias.npy --backend {backend} pair.npz"
    command(f"{line} -o out.npz")
    with np.load("out.npz") as found:
        assert list(found) == ["sum", ".._file.0"]
        assert np.array_equal(found["sum"], -3 * X + X[1])
    command(f"{line} -o each/out.npy")
    assert files_below("each") == ["out..._file.0.npy", "out.sum.npy"]
    command(f"{line} -o one.npy --result .._file.0")
    assert np.array_equal(np.load("one.npy"), X > 2)


def test_archives_go_in_order_and_numbers_are_arguments(command):
    passing("[2,3],f32", "[1,3],f64", "int", "float", "bool")
    np.savez("in.npz", np.asfortranarray(X).astype(">f4"), X[0])
    command("run m.mlir in.npz -7 arg4=false 0.5 -o out.npz")
    found = [x.tolist() for x in np.load("out.npz").values()]
    assert found == [X.tolist(), [X[0].tolist()], -7, 0.5, False]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32, np.int64])
def test_bfloat16_is_read_either_way_and_written_as_float32(command, dtype):
    passing("[2,3],bf16")
    np.save("in.npy", X.astype(dtype))
    assert "note" not in command("run m.mlir in.npy -o out.npy")
    assert np.load("out.npy").dtype == np.float32 and np.array_equal(np.load("out.npy"), X)


def test_rounding_is_noted(command):
    passing("[2,3],f32")
    np.save("in.npy", X.astype(np.float64) / 7)
    assert "in.npy: note: float64 is rounded" in command("run m.mlir in.npy -o out.npy")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("m.mlir missing.npy", "missing.npy: error: No such file"),
        ("m.mlir x.npy", "m.mlir: error: there is no INPUT for arg1"),
        ("m.mlir x.npy i.npy i.npy", "i.npy: error: there are too many inputs"),
        ("m.mlir x.npy arg=i.npy", "m.mlir: error: there is no parameter 'arg'"),
        ("m.mlir misspelt.npz", "misspelt.npz: error: there is no parameter 'agr1'"),
        ("m.mlir x.npy half.npy", "half.npy: error: arg1 is int32, which cannot hold 0.5"),
        ("m.mlir huge.npy i.npy", "huge.npy: error: arg0 is float32, which cannot hold 1e+300"),
        ("m.mlir turned.npy i.npy", "turned.npy: error: expected float32[2, 3] for arg0"),
        ("m.mlir bytes.npy i.npy", "bytes.npy: error: it is uint8, but arg0 is float32; scale"),
        ("m.mlir objects.npy i.npy", "objects.npy: error: cannot read it: it holds pickled"),
        ("m.mlir cut.npy i.npy", "cut.npy: error: cannot read it"),
        ("m.mlir empty.npz", "empty.npz: error: it is not a file from numpy.save"),
        ("x.npy x.npy", "x.npy: error: expected the path of"),
        ("missing.loom x.npy", "missing.loom: error: "),
    ],
)
def test_a_fault_names_its_file(command, words, message):
    passing("[2,3],f32", "[2,3],si32")
    arrays = {"x": X, "i": X.astype(int), "half": X / 2, "turned": X.T, "bytes": X.astype("u1")}
    for name, x in (arrays | {"objects": X.astype(object), "huge": np.full((2, 3), 1e300)}).items():
        np.save(name, x)
    np.savez("misspelt.npz", arg0=X, agr1=X)
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-5])
    Path("empty.npz").touch()
    assert command(f"run {words} -o out.npz", 1).startswith(message)
    assert not Path("out.npz").exists()


@pytest.mark.parametrize(
    "output", ["x.npy", "a/../x.npy", "soft.npy", "hard.npy", "model.npy", "."]
)
def test_no_input_is_overwritten(command, output):
    passing("[2,3],f32")
    np.save("x.npy", X.astype(np.float64))
    os.symlink("x.npy", "soft.npy")
    os.link("x.npy", "hard.npy")
    os.symlink("m.mlir", "model.npy")
    before = {name: Path(name).read_bytes() for name in files_below(".")}
    assert "would overwrite" in command(f"run m.mlir x.npy -o {output}", 1)
    assert {name: Path(name).read_bytes() for name in files_below(".")} == before


def test_a_folder_loses_nothing_and_goes_on_after_bad_files(command):
    passing("[?,?,3],ui8")
    Path("in/deep").mkdir(parents=True)
    names = ["a.bmp", "a.png", "a.png.tif", "B.PNG", "b.tif", "deep/a.png", "z z.png"]
    for n, name in enumerate(names):
        Image.fromarray(PHOTO + n).save(f"in/{name}")
    for name in (".DS_Store", "._a.png", "Thumbs.db", "empty.jpg"):
        Path("in", name).touch()
    Path("in/cut.png").write_bytes(Path("in/a.png").read_bytes()[:90])
    os.symlink("nowhere", "in/gone.png")
    os.symlink("..", "in/deep/cycle")
    os.mkfifo("in/pipe.png")
    for _ in range(2):  # The results of the first run are no inputs of the second.
        *errors, summary = command("run m.mlir in -o in/out", 1).splitlines()
        assert [line.partition(": error: ")[0] for line in errors] == [
            f"in/{name}" for name in ("cut.png", "empty.jpg", "gone.png", "pipe.png")
        ]
        assert summary == "in/out: 7 files processed, 4 failed"
    stems = [*names[:5], "deep/a", "z z"]
    assert files_below("in/out") == sorted(f"{stem}.png" for stem in stems)
    for n, stem in enumerate(stems):
        assert np.array_equal(Image.open(f"in/out/{stem}.png"), PHOTO + n)
    assert "holds the inputs" in command("run m.mlir in -o in/deep/cycle", 1)
    assert "need a folder" in command("run m.mlir in -o out.png", 1)


def test_many_files_share_the_other_arguments_and_the_notes(command):
    passing("[?,?,3],f32", "int")
    for name in ("one", "two"):
        Path(name).mkdir()
        Image.fromarray(PHOTO).save(f"{name}/a.png")
    said = command("run m.mlir one/a.png two/a.png arg1=4 -o out")
    assert said.count("--range") == 1 and "2 files: note: black to white" in said
    assert files_below("out") == ["one/a.npz", "two/a.npz"]
    command("run m.mlir one 4 -o pictures --result result_0 --format png")
    assert np.array_equal(Image.open("pictures/a.png"), PHOTO)


def test_a_terminal_shows_progress(command, monkeypatch):
    passing("[2,3],f32")
    Path("in").mkdir()
    np.save("in/x.npy", X)
    assert "0/1" not in command("run m.mlir in -o out")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "0/1" in command("run m.mlir in -o out")


def test_an_interrupt_ends_quietly(command, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    passing("[2,3],f32")
    np.save("x.npy", X)
    monkeypatch.setattr(models, "call", interrupt)
    assert command("run m.mlir x.npy -o out.npy", 130) == ""


def test_a_saved_program_and_help_need_no_compiler(command):
    passing("[2,3],f32")
    torchloom.compile("m.mlir").save("m.loom")
    np.save("x.npy", X)
    script = """
import sys
from torchloom.tools.cli import main
assert main("run m.loom x.npy -o out.npy".split()) == 0
try:
    main(["--help"])
except SystemExit:
    print(sys.modules.keys() & {"torch", "xdsl", "PIL"})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "explain" in done.stdout and done.stdout.endswith("set()\n"), done
    assert np.array_equal(np.load("out.npy"), X)
