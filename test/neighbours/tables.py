"""The cases of every table in `test/e2e`, by names such as `pool.maximum.dilated`."""

import importlib
import random
import re
from pathlib import Path

import torch
from harness import tensors_of

MODULES = [
    importlib.import_module(f"e2e.{path.stem}")
    for path in sorted((Path(__file__).parents[1] / "e2e").glob("test_*.py"))
]
CASES = {
    re.sub(
        r"[^\w.]", "_", re.sub(r"(^e2e\.|\b)test_", "", f"{module.__name__}.{table}.{name}")
    ): case
    for module in MODULES
    for table, test in vars(module).items()
    if table.startswith("test_")
    for name, case in getattr(test, "cases", {}).items()
}


def some(names, config, count, seed, always=()):
    """All with `--all`, and otherwise a few that mostly stay the same as the tables grow."""
    if config.getoption("all"):
        part, parts = map(int, config.getoption("part").split("/"))
        return list(names)[part - 1 :: parts]
    ranked = sorted(names, key=lambda name: random.Random(f"{seed} {name}").random())
    return list(dict.fromkeys([*always, *ranked[:count]]))


def flat_examples(case, function=None):
    """For each input of a case: its tensors, and those of the result."""
    for inputs in (case.inputs, *case.also):
        with torch.no_grad():
            yield (
                tensors_of(inputs),
                tensors_of((function or case.reference or case.function)(*inputs)),
            )
