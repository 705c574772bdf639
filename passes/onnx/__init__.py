"""ONNX's operators in terms of aten ops, one module for each family.

A converter takes an `OnnxOps`, the node's inputs up to a `/`, and its attributes by keyword. What
it does not declare is refused, as is a value that does not fit its annotation. A parameter between
`/` and `*` is an attribute in some opsets and an input in others.
"""

from torchloom.shape_lib.registry import Registry, import_families

OPSETS = range(7, 30)

converts = Registry()
import_families(__name__)
