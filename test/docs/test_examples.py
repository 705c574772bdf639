import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/deployment.md"])
def test_the_python_in_the_manual_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, {})


def test_the_routes_to_torch_mlir_and_iree_run():
    for package in ("torch_mlir", "iree.compiler", "iree.runtime"):
        pytest.importorskip(package)
    test_the_python_in_the_manual_runs("docs/neighbours.md")


def test_the_demo_equals_eager(capsys):
    runpy.run_path(str(ROOT / "examples/demo.py"))
    assert "equal to eager" in capsys.readouterr().out
