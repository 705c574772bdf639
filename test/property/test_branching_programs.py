"""Random programs with nested branches on sizes, of inputs and from data, give eager's answers.

To run many: TORCHLOOM_EXAMPLES=20 pytest test/property/test_branching_programs.py
"""

import os
import random
import runpy
import warnings
from textwrap import indent

import pytest
import torch
from devices import interpreting_linalg
from harness import assert_same, randn

import torchloom

PROGRAMS = 4 * int(os.environ.get("TORCHLOOM_EXAMPLES", 1))

# The variables `x`, `y` and `z` are rows of two numbers, and `n` is an integer.
CONDITIONS = ["{t}.shape[0] > {k}", "{t}.shape[0] % {k} == 0", "{t}.shape[0] == {k} + 2", "n < 4"]
CONDITIONS += ["not {t}.numel()", "{t}.shape[0] > {u}.shape[0] or n == 5"]
STEPS = [
    "{t} = {u}[{u}[:, 0] > 0]",
    "{t} = {u}.sin() + n",
    "{t} = torch.cat([{t}, {u} * {k}])",
    "{t} = F.pad({u}, (0, 0, 0, n % {k}))",
    "{t} = {u}.flip(0).cumsum(1)",
    "{t} = {t} - {u}.sum(0)",
    "{t} = {u}[::{k}] * 2",
    "n = {u}.shape[0] + {k}",
]


def source_of(rng):
    branches = iter(range(3))

    def filled(templates):
        t, u = rng.choices("xyz", k=2)
        return rng.choice(templates).format(t=t, u=u, k=rng.randint(2, 3))

    def block(length, odds):
        lines = []
        for _ in range(length):
            if rng.random() > odds or next(branches, None) is None:
                lines.append(filled(STEPS))
                continue
            then = block(rng.randint(1, 2), 0.2) + "\nreturn y, x, z, n" * (rng.random() < 0.2)
            lines.append(f"if {filled(CONDITIONS)}:\n{indent(then, '    ')}")
            lines += [f"else:\n{indent(block(1, 0.2), '    ')}"] * (rng.random() < 0.4)
        return "\n".join(lines)

    body = f"y, z, n = x.cos(), -x, x.shape[0]\n{block(6, 0.45)}\nreturn x, y, z, n"
    return f"import torch\nimport torch.nn.functional as F\ndef f(x):\n{indent(body, '    ')}\n"


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_calls_agree_with_eager_unless_a_side_is_said_to_be_out(seed, tmp_path):
    (path := tmp_path / "model.py").write_text(source := source_of(rng := random.Random(seed)))
    function, shapes = runpy.run_path(str(path))["f"], ({0: torch.export.Dim.DYNAMIC},)
    with warnings.catch_warnings(record=True) as caught, interpreting_linalg():
        warnings.simplefilter("always")
        program = torchloom.compile(function, randn(rng.randint(3, 8), 2), dynamic_shapes=shapes)
    is_whole = not any("calls are refused" in str(x.message) for x in caught)
    for x in (randn(rows, 2) + shift for rows in range(2, 10) for shift in (-9, 0, 9)):
        try:
            assert_same(program(x), function(x), tolerance=1e-4, layout=False)
        except (AssertionError, torchloom.InputError) as error:
            error.add_note(f"for {x}, in\n{source}")
            if is_whole or isinstance(error, AssertionError):
                raise
