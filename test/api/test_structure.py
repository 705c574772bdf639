"""Which module may import which, and that each op has all of its parts."""

import ast
import re
import subprocess
import sys
import tomllib
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision  # noqa: F401 (It registers its ops.)

from torchloom.base.torch_quantization import registers_quantized_ops
from torchloom.dialects.schemas import SCHEMAS
from torchloom.frontend.pytorch import foreign_ops
from torchloom.lowering import linalg
from torchloom.passes.decompositions import OPS
from torchloom.shape_lib.ops import declare

ROOT = Path(__file__).parents[2]
POOL = Path(__file__).parent / "inputs" / "inception_avg_pool.mlir"
LAYERS = [  # Each may import those before it.
    *("base", "shape_lib", "runtime", "dialects", "interpreter"),
    *("lowering", "passes", "frontend", "driver", "api", "tools"),
]
MODULES = {
    ".".join(("torchloom", *path.relative_to(ROOT).with_suffix("").parts))
    .replace("torchloom.api", "torchloom")
    .removesuffix(".__init__"): path
    for layer in LAYERS
    for path in (ROOT / layer).rglob("*.py")
}


@cache
def imported_by(module):
    """Our modules that it imports, at the top or within a function."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            names |= {name if name in MODULES else node.module for name in members}
    return names & MODULES.keys()


def height(module):
    return LAYERS.index(MODULES[module].relative_to(ROOT).parts[0])


def test_imports_run_down_the_layers():
    pairs = [(module, other) for module in MODULES for other in imported_by(module)]
    assert len(pairs) > len(MODULES)
    assert [(module, other) for module, other in pairs if height(other) > height(module)] == []


def test_no_modules_import_each_other():
    TopologicalSorter({module: imported_by(module) for module in MODULES}).prepare()


def test_every_package_is_installed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    packages = {name for name, path in MODULES.items() if path.stem == "__init__"}
    assert set(project["tool"]["setuptools"]["packages"]) == packages


def packages_loaded_by(code):
    """Runs `code` where no program, such as a C compiler, can be found."""
    script = f"{code}\nimport sys; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], env={"PATH": ""}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return set(done.stdout.decode().splitlines()[-1].split())


def test_text_compiles_and_runs_without_torch_or_a_c_compiler():
    loaded = packages_loaded_by(f"""
import numpy as np, torchloom
from torchloom.tools.opt import main
assert main([{str(POOL)!r}, "--convert-torch-to-linalg"]) == 0
assert np.allclose(torchloom.compile({str(POOL)!r})(np.ones((32, 384, 25, 25), np.float32)), 1)
""")
    assert "xdsl" in loaded
    assert not loaded & {"torch", "ml_dtypes"}


def test_running_native_code_needs_neither_torch_nor_xdsl():
    loaded = packages_loaded_by("import torchloom.program, torchloom.runtime.native")
    assert "numpy" in loaded
    assert not loaded & {"torch", "xdsl", "ml_dtypes"}


def test_each_schema_is_pytorchs():
    registers_quantized_ops()
    for schema in (schema for schema in SCHEMAS.values() if not schema.is_own):
        name, _, overload = schema.text.partition("(")[0].partition(".")
        if "lanczos" in name and not hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"):
            continue
        theirs = torch._C._get_schema(name, overload)
        assert schema.text == str(theirs)
        assert [p.name for p in schema.parameters] == [a.name for a in theirs.arguments]
        assert len(schema.results) == len(theirs.returns), schema.name


def test_no_schema_is_listed_twice():
    files = (ROOT / "dialects" / "schemas").glob("*.txt")
    assert sum(len(file.read_text(encoding="utf-8").splitlines()) for file in files) == len(SCHEMAS)


def test_each_op_has_either_a_decomposition_or_a_rule():
    assert [name for name in SCHEMAS if bool(OPS[name].rule) == bool(OPS[name].decomposition)] == []
    assert {name for name, op in OPS.items() if op.decomposition} <= SCHEMAS.keys()


def test_each_rule_that_makes_tensors_has_a_lowering():
    makes_tensors = {name for name, schema in SCHEMAS.items() if "Tensor" in schema.results}
    with_rules = {name for name, op in OPS.items() if op.rule}
    lowered = {name for name, op in linalg.OPS.items() if op.lowering}
    assert makes_tensors & with_rules <= lowered <= with_rules


def test_a_record_without_a_schema_names_something_in_pytorch():
    for name in (name for name, op in foreign_ops.OPS.items() if not op.rule):
        if name not in SCHEMAS:
            function, _, overload = name.partition(".")
            overloads = getattr(torch.ops.aten, function, None)
            assert hasattr(overloads, overload or "default") or hasattr(F, name), name


def test_a_fact_is_declared_once_and_must_exist():
    with pytest.raises(ValueError, match="the rounds of 'floor' is declared twice"):
        declare("floor", rounds=True)
    with pytest.raises(AttributeError, match="is_round"):
        declare("floor", is_round=True)


def test_decompositions_name_only_ops_that_exist():
    named = {
        name
        for path in (ROOT / "passes" / "decompositions").glob("*.py")
        for name in re.findall(r'\bops\(\s*"([\w.]+)"', path.read_text(encoding="utf-8"))
    }
    assert "permute" in named
    assert named - SCHEMAS.keys() <= {"prim.If", "prim.Loop"}  # The tracer builds these itself.
