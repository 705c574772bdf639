import re
from pathlib import Path

from torchloom.passes.onnx import OPSETS, converts

PAGE = (Path(__file__).parents[2] / "docs/onnx.md").read_text(encoding="utf-8")


def test_the_list_of_operators_is_current():
    heading = f"Opsets {OPSETS[0]} to {OPSETS[-1]} of the standard domain:\n\n"
    listed = PAGE.partition(heading)[2].partition("\n\n")[0]
    assert re.findall(r"\w+", listed) == sorted(converts)
