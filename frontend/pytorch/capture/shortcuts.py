"""Traces the ops whose fake kernels ask whether a size is 0 or 1, for sizes that depend on data.

These ops stay whole in the graph, and their results' sizes follow one rule whatever the answer.
So the trace is told the answer for a large size, and learns nothing from it.
"""

from contextlib import AbstractContextManager

import torch

from torchloom.base.torch_internals import running_ops
from torchloom.base.torch_number_hooks import answering_on_data
from torchloom.frontend.pytorch.layouts import for_large_counts
from torchloom.frontend.pytorch.operators import op_name_of

_WITH_SHORTCUTS = {
    *("batch_norm", "instance_norm", "cdist", "_cdist_forward"),
    *("cosine_similarity", "scaled_dot_product_attention"),
}


def passing_shortcuts() -> AbstractContextManager[None]:
    return answering_on_data(_answer)


def _answer(question: torch.SymBool) -> bool | None:
    if _WITH_SHORTCUTS.isdisjoint(map(op_name_of, running_ops())):
        return None
    return bool(for_large_counts(question))
