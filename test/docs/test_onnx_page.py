import re
from pathlib import Path

from torchloom.passes.onnx import OPSETS, converts

PAGE = (Path(__file__).parents[2] / "docs/onnx.md").read_text(encoding="utf-8")


def test_the_list_of_operators_is_current():
    heading = f"Opsets {OPSETS[0]} to {OPSETS[-1]} of the standard domain:\n\n"
    listed = PAGE.partition(heading)[2].partition("\n\n")[0]
    assert re.findall(r"\w+", listed) == sorted(name for name in converts if "." not in name)


def test_the_operators_of_onnx_runtime_are_listed():
    listed = PAGE.partition("Of ONNX Runtime's domain `com.microsoft`:\n\n")[2].partition("\n\n")[0]
    names = [f"com.microsoft.{name}" for name in re.findall(r"\w+", listed)]
    assert names == sorted(name for name in converts if "." in name)
