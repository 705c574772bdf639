"""Writes the models that the tests of the `torchloom` command run."""

from pathlib import Path

import torch


def passing(*types, name="m.mlir"):
    """Writes a model that gives back its arguments, whose types are such as '[?,?,3],ui8'."""
    types = [f"!torch.vtensor<{t}>" if "[" in t else f"!torch.{t}" for t in types]
    values, listed = [f"%arg{n}" for n in range(len(types))], ", ".join(types)
    parameters = ", ".join(f"{value}: {t}" for value, t in zip(values, types))
    body = f"return {', '.join(values)} : {listed}"
    Path(name).write_text(f"func.func @main({parameters}) -> ({listed}) {{\n  {body}\n}}\n")


def export(model, *args, name="m.pt2", **options):
    torch.export.save(torch.export.export(model, args, **options), name)
