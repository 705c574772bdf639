"""Whether a result may be timed: ours by the tests' comparison, a peer's by a looser one."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from workloads import MODELS

sys.path.append(str(Path(__file__).parents[1] / "test"))
from harness import assert_same

_NETWORK_TOLERANCE = 1e-4


def require_eagers_answer(
    name: str, result: Any, expected: Any, is_network: bool = False, layout: bool = True
) -> None:
    tolerance = _NETWORK_TOLERANCE if is_network or name in MODELS else None
    try:
        assert_same(result, expected, tolerance=tolerance, layout=layout)
    except AssertionError as error:
        raise SystemExit(f"torchloom is wrong on {name}: {error}") from error


def is_near(result: Any, expected: Any, share: float = 0.9) -> bool:
    """Peers do not promise eager's roundings or ties, and ruling one out would flatter us."""
    theirs, eagers = [torch.as_tensor(x) for x in tree_leaves(result)], tree_leaves(expected)
    if [x.shape for x in theirs] != [x.shape for x in eagers]:
        return False
    for x, y in zip(theirs, eagers):
        slack = (
            max(1e-3, torch.finfo(y.dtype).eps * 2) * y.abs().max() if y.is_floating_point() else 1
        )
        if ((x.double() - y.double()).abs() <= slack).double().mean() < share:
            return False
    return True
