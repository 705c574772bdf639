"""Tuning. A made-up clock decides the winners, so that no test depends on real times."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, assert_same, integers, randn

import torchloom
from torchloom.dialects.plans import plans_of
from torchloom.driver import tuning
from torchloom.tools import cli

IMAGE, WEIGHT = randn(1, 8, 40, 52), randn(16, 8, 3, 3)


def pool(x):
    return F.max_pool2d(x, 3, 2, 1)


class Rounds:
    """Makes a call as slow as `cost` says of its plans, and each compile take one second."""

    def __init__(self, monkeypatch):
        self.cost, self.tried, self.now, self.winners = lambda plans: 1, [], 0, None
        compile_, search = tuning._Timed.__init__, tuning.tune

        def timed(program, planned, chosen, *others):
            compile_(program, planned, chosen, *others)
            plans = [chosen.get(n, plans_of(op)) for n, op in enumerate(tuning._kernels(planned))]
            program.costs = list(map(self.cost, plans))
            self.tried.append(plans)
            self.now += 1

        def tune(module, **options):
            search(module, **options)
            self.winners = list(map(plans_of, tuning._kernels(module)))

        monkeypatch.setattr(tuning._Timed, "__init__", timed)
        monkeypatch.setattr(tuning, "_times", lambda programs: [x.costs for x in programs])
        monkeypatch.setattr(tuning, "time", self)
        monkeypatch.setattr("torchloom.driver.compilation.tune", tune)

    def monotonic(self):
        return self.now


@pytest.fixture
def rounds(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TORCHLOOM_CACHE_BYTES", raising=False)
    return Rounds(monkeypatch)


def test_the_search_climbs_to_the_fastest_plan(rounds):
    rounds.cost = lambda plans: 1 / plans[0].registers
    program = torchloom.compile(lambda x: x + 1, (randn(64),), tune=1000)
    assert [plan.registers for [plan] in (*rounds.tried[0], *rounds.winners)] == [1, 8]
    assert len(rounds.tried) == len(set(map(str, rounds.tried))) < 1000
    assert_same(program(x := randn(64)), x + 1)


def test_without_a_gain_the_plans_stay(rounds):
    torchloom.compile(pool, (IMAGE,), tune=4)
    assert len(rounds.tried) == 4
    assert rounds.winners == rounds.tried[0]


def test_winners_come_from_the_cache(rounds):
    first = torchloom.compile(pool, (IMAGE,), tune=2, threads=1)
    second = torchloom.compile(pool, (IMAGE,), tune=2, threads=1)
    assert len(rounds.tried) == 2
    assert first._code.objects == second._code.objects
    torchloom.compile(pool, (IMAGE,), tune=2, threads=2)
    assert len(rounds.tried) == 4


def test_only_the_alternative_that_is_timed_changes(rounds):
    rounds.cost = lambda plans: 0.5 ** len(rounds.tried)
    x, other = randn(2, 3, 4, 3000), randn(2, 3, 5, 40)
    program = torchloom.compile(lambda x: x.sum(-1), (x,), dynamic_shapes=(ANY_SIZE,), tune=4)
    [(few, many)], [(few_after, many_after)] = rounds.tried[0], rounds.winners
    assert few_after == few
    assert many_after != many
    for example in (x, other):
        assert_same(program(example), example.sum(-1))


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: pool(F.conv2d(x, WEIGHT).relu()), IMAGE),
        (lambda x: F.interpolate(x, (30, 33), mode="bicubic"), integers(1, 3, 40, 52)),
    ],
)
def test_eagers_answer_when_every_trial_wins(rounds, function, x):
    rounds.cost = lambda plans: 0.5 ** len(rounds.tried)
    program = torchloom.compile(function, (x,), tune=6)
    assert rounds.winners != rounds.tried[0]
    assert_same(program(x), function(x))


def test_with_the_real_clock(tmp_path):
    torch.export.save(
        torch.export.export(torch.nn.MaxPool2d(3, 2, 1), (IMAGE,)), tmp_path / "a.pt2"
    )
    assert_same(torchloom.compile(tmp_path / "a.pt2", tune=0.5)(IMAGE), pool(IMAGE))


@pytest.mark.parametrize("suffix", [".loom", ".o"])
def test_the_command(rounds, tmp_path, suffix):
    exported = torch.export.export(
        torch.nn.MaxPool2d(3, 2, 1), (IMAGE,), dynamic_shapes=(ANY_SIZE,)
    )
    torch.export.save(exported, model := tmp_path / "pool.pt2")
    np.save(example := tmp_path / "x.npy", IMAGE.numpy())
    output = tmp_path / f"pool{suffix}"
    assert cli.main(["compile", str(model), str(example), "-o", str(output), "--tune", "2"]) == 0
    assert len(rounds.tried) == 2
    if suffix == ".loom":
        assert_same(torchloom.load(output)(IMAGE), pool(IMAGE))
    with pytest.raises(torchloom.CompileError, match="tune needs example_inputs"):
        torchloom.compile(model, tune=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"tune": x}, "a number of seconds") for x in (True, -1, "5", float("nan"))),
        ({"tune": 1, "backend": "interpreter"}, "not for the interpreter back end"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(torchloom.CompileError, match=message):
        torchloom.compile(pool, (IMAGE,), **options)


def test_examples_that_the_program_refuses():
    with pytest.raises(torchloom.CompileError, match=r"refuses its examples.*range"):
        torchloom.compile(lambda x, i: x[i], (randn(4), torch.tensor([9])), tune=1)
