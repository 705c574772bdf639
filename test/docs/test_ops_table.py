import runpy
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_table_of_ops_is_current():
    page = runpy.run_path(str(DOCS / "generate_ops.py"))["page"]()
    written = (DOCS / "ops.md").read_text(encoding="utf-8")
    assert written == page, "run python docs/generate_ops.py"
