"""What lit cannot say of torchloom-opt: exact exit codes, and every pass on every level."""

import shlex
import tempfile
from pathlib import Path

import pytest
import torch

import torchloom
from torchloom.driver.pipelines import PASSES, PIPELINES
from torchloom.frontend.mlir.parser import parse_text
from torchloom.tools.opt import main

NEAREST = Path(__file__).parents[1] / "api" / "inputs" / "nearest_tiny.mlir"


NEEDED_FIRST = {"loom-emit-loops": ["--loom-to-plans-pipeline"]}


@pytest.mark.parametrize("level", ["torch", "linalg", "loops"])
def test_every_pass_takes_every_level(level, tmp_path, capsys):
    path = tmp_path / "model.mlir"
    path.write_text(torchloom.lower(NEAREST, to=level))
    for name in (*PASSES, *PIPELINES):
        first = NEEDED_FIRST.get(name, [])
        assert main([str(path), *first, f"--{name}", f"--{name}"]) == 0, name
        assert "func.func @main" in str(parse_text(capsys.readouterr().out))


def test_help_lists_every_pass(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert {f"--{name}" for name in (*PASSES, *PIPELINES)} <= set(capsys.readouterr().out.split())


def test_help_lists_each_option(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    listed = "max-ops=<int> the most ops to copy into one function (default: 1000000)"
    assert listed in " ".join(capsys.readouterr().out.split())


def test_a_bare_pass_does_not_take_the_file_for_its_options():
    assert main(["--inline", str(NEAREST)]) == main(["-inline=", str(NEAREST)]) == 0


def test_a_reproducer_replays_options(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(PASSES["loom-fold-constants"], "apply", lambda self, *_: {}[repr(self)])
    arguments = [str(NEAREST), "--dce", "--loom-fold-constants=max-elements=7 max-cheap-elements=3"]
    for _ in ("first", "replayed"):
        assert main(arguments) == 1
        error = capsys.readouterr().err
        assert "max_elements=7, max_cheap_elements=3" in error
        _, *arguments = shlex.split(error.splitlines()[-1])


def test_a_failure_exits_with_1_and_keeps_the_output_file(tmp_path, capsys):
    source, output = tmp_path / "bad.mlir", tmp_path / "out.mlir"
    source.write_text("func.func @main( {")
    output.write_text("as before")
    assert main([str(source), "-o", str(output)]) == 1
    assert capsys.readouterr().err.startswith(f"{source}:1:18: error: ")
    assert output.read_text() == "as before"


def test_files_that_cannot_be_opened_are_named(tmp_path, capsys):
    missing = tmp_path / "missing" / "model.mlir"
    assert main([str(missing)]) == main([str(NEAREST), "-o", str(missing)]) == 1
    read, write = capsys.readouterr().err.splitlines()
    assert read.startswith(f"{missing}: error: cannot read it")
    assert write.startswith(f"{missing}: error: cannot write it")


@pytest.mark.parametrize("word", ["--canonicalise", "canonicalize", "--pass-pipeline=canonicalise"])
def test_a_misspelt_pass_gets_a_suggestion(word, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([str(NEAREST), word])
    assert capsys.readouterr().err.endswith("; did you mean --canonicalize?\n")


@pytest.mark.parametrize("name", ["model.pt2", "model.onnx", "model.loom"])
def test_other_models_are_not_read_as_text(name, capsys):
    assert main([name]) == 1
    assert "not MLIR text; " in capsys.readouterr().err


def test_a_crash_in_a_pass_is_a_diagnostic(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(PASSES["dce"], "apply", lambda *_: 1 / 0)
    assert main([str(NEAREST), "--dce"]) == 1
    assert capsys.readouterr().err.startswith(f"{NEAREST}:1:1: error: internal error in dce")


@pytest.mark.parametrize(
    ("broken", "step"),
    [
        ("torchloom.passes.fuse._Fusion.run", "loom-fuse"),
        ("torchloom.runtime.jit.optimize", "loom-generate-code"),
    ],
)
def test_an_internal_failure_can_be_replayed(broken, step, monkeypatch, capsys, tmp_path):
    (folder := tmp_path / "with space").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with monkeypatch.context() as patch:
        patch.setattr(broken, lambda *_: 1 / 0)
        with pytest.raises(torchloom.CompileError, match=f"internal error in {step}") as failure:
            torchloom.compile(torch.nn.Conv2d(2, 3, 3), (torch.ones(1, 2, 5, 5),))
        tool, *arguments = shlex.split(str(failure.value).splitlines()[-1])
        assert (tool, main(arguments)) == ("torchloom-opt", 1)
        assert f"internal error in {step}: ZeroDivisionError" in capsys.readouterr().err
    assert main(arguments) == 0


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ("builtin.module(dce", "is not closed"),
        ("builtin.module(dce))", "unexpected ')'"),
        ("builtin.module(dce{depth=1})", "dce has no option 'depth'; it takes none"),
        ("inline{depth=1}", "inline has no option 'depth'; its options are max-ops"),
        ("inline{max-ops=many}", "'max-ops' must be one int"),
        ("inline{max-ops=true}", "'max-ops' must be one int"),
        ("inline{max-ops=1,2}", "'max-ops' must be one int"),
        ("inline{max-ops}", "'max-ops' must be one int"),
        ("inline{max-ops=}", "cannot read 'inline{max-ops=}'"),
        ("inline{max-ops=1", "a '{' is not closed"),
        ("loom-to-loops-pipeline{x=1}", "takes no options"),
        ("gpu.module(dce)", "cannot run passes on 'gpu.module'"),
    ],
)
def test_a_malformed_pipeline_is_explained(pipeline, message, capsys):
    with pytest.raises(SystemExit):
        main([f"--pass-pipeline={pipeline}"])
    assert message in capsys.readouterr().err


def test_a_long_string_without_an_end_is_an_error(tmp_path):
    (path := tmp_path / "m.mlir").write_text(f'%0 = "{"a" * 200}\n')
    with pytest.raises(torchloom.CompileError, match="closing string"):
        torchloom.lower(path)
