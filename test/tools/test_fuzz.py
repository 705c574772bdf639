"""Mutated text and pipelines give a result or a diagnostic. `TORCHLOOM_EXAMPLES` makes more."""

import contextlib
import os
import random
import re
from pathlib import Path

import pytest

from torchloom.driver.pipelines import PASSES, PIPELINES, TO_LINALG
from torchloom.tools.opt import main

TESTS = Path(__file__).parents[1]
SCALE = int(os.environ.get("TORCHLOOM_EXAMPLES", 1))
TOKEN = re.compile(r'"[^"\n]*"|[%!#@]?[\w.]+|\s+|.')
ODD = [*'<>[](){},:=?*-"%!\\\0é', "->", "-1", "0", "1e999", "9" * 30, "0x", "none", "unk", "loc("]


def torch_texts():
    files = [*TESTS.glob("api/inputs/*.mlir"), *TESTS.glob("passes/*.mlir")]
    files += [TESTS / "dialects/torch.mlir", TESTS / "frontend/text.mlir"]
    parts = (part for file in sorted(files) for part in file.read_text("utf-8").split("// -----"))
    texts = (re.sub(r"//.*", "", part).strip() for part in parts)
    return [text for text in texts if "!torch" in text]


def mutated(rng, text, words):
    tokens = TOKEN.findall(text)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at = rng.choice([n for n, token in enumerate(tokens) if token.strip()])
        alike = [w for w in words if w[0] == tokens[at][0] or (w + tokens[at]).isdigit()]
        choices = ["", tokens[at] * 2, rng.choice(ODD), rng.choice(words)]
        tokens[at] = rng.choice(choices + [rng.choice(alike or words)] * 4)
    return "".join(tokens)


@pytest.mark.parametrize("seed", range(2 * SCALE))
def test_torch_text(seed, tmp_path, capsys):
    rng, texts, path = random.Random(seed), torch_texts(), tmp_path / "m.mlir"
    words = sorted({token for text in texts for token in TOKEN.findall(text) if token.strip()})
    statuses = set()
    for _ in range(150):
        path.write_text(text := mutated(rng, rng.choice(texts), words), "utf-8")
        statuses.add(status := main([str(path), f"--{TO_LINALG}"]))
        errors = capsys.readouterr().err
        assert "internal error" not in errors, text
        assert bool(re.match(rf"{re.escape(str(path))}:\d+:\d+: error: ", errors)) == status, text
    assert statuses == {0, 1}


def test_pipelines(capsys):
    rng, words = random.Random(0), [*PASSES, *PIPELINES, "func.func", "any"]
    model = str(TESTS / "api/inputs/nearest_tiny.mlir")
    for _ in range(100 * SCALE):
        names = rng.sample(words[:-2], 3)
        text = "builtin.module({},func.func({},{}))".format(*names)
        with contextlib.suppress(SystemExit):
            main([model, f"--pass-pipeline={rng.choice([text, mutated(rng, text, words)])}"])
        assert "internal error" not in capsys.readouterr().err, text
