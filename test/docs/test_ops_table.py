import runpy
from pathlib import Path

import pytest
import torch

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.skipif(not torch.__version__.startswith("2.14."), reason="the page is for 2.14")
def test_the_table_of_ops_is_current():
    page = runpy.run_path(str(DOCS / "generate_ops.py"))["page"]()
    written = (DOCS / "ops.md").read_text(encoding="utf-8")
    assert written == page, "run python docs/generate_ops.py"
