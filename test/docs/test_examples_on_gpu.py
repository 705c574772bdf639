"""The Python in the manual's page on GPUs runs."""

import re
from pathlib import Path


def test_the_first_example_runs(gpu):
    text = (Path(__file__).parents[2] / "docs/gpu.md").read_text("utf-8")
    [block] = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(block, names := {})
    assert ".entry" in names["ptx"]
