"""Whether a resize of floats may sum in our order, which is up to three times as fast as eager's.

It must not if its result may become an integer, or be compared. Then the last bit decides a pixel.
That can be ruled out only at the end of a call, when the record is complete.
"""

from collections.abc import Iterable
from functools import lru_cache

from torchloom.deferred.layouts import REMEMBERED
from torchloom.deferred.nodes import FUNCTION, INPUT, LITERAL, RESIZES, Node, Op

_CONTINUOUS = {
    *(INPUT, LITERAL, "_to_copy", "cat", "flip", "pad", "constant_pad_nd", "clamp"),
    *(f"{name}.{kind}" for name in ("add", "sub", "mul", "div") for kind in ("Tensor", "Scalar")),
}


def resizes_floats(op: Op) -> bool:
    return op.target in RESIZES and op.dtype.is_floating_point


def blends(op: Op) -> bool:
    """Whether it has a resize that sums floats."""
    if op.target == FUNCTION:
        return any(blends(own) for own, _ in op.arguments)
    return resizes_floats(op) and "nearest" not in op.target


@lru_cache(REMEMBERED)
def _is_continuous(op: Op) -> bool:
    if op.target == FUNCTION:
        return all(_is_continuous(own) for own, _ in op.arguments)
    is_listed = op.is_view or op.target in _CONTINUOUS or op.target in RESIZES
    return is_listed and (
        op.dtype is None or (op.dtype.is_floating_point and op.dtype.itemsize > 2)
    )


def allows_any_order(results: Iterable[Node]) -> bool:
    """Whether only continuous functions lie between such resizes and the `results`."""
    is_resized: dict[Node, bool] = {}  # itself, or something that it is computed from

    def allows(node: Node) -> bool:
        if node in is_resized:
            return True
        if not all(map(allows, node.operands)):
            return False
        reads_resized = any(map(is_resized.get, node.operands))
        is_resized[node] = reads_resized or resizes_floats(node.op)
        return not reads_resized or _is_continuous(node.op)

    return all(map(allows, results))
