"""Models of one node, and seeded random trials of them.

`TORCHLOOM_EXAMPLES=20 pytest test/onnx -k random` tries twenty times as many.
"""

import os
import warnings
from dataclasses import dataclass, field

import numpy as np
from onnx_harness import compiled, helper, onnx, random, run


def seeds(count):
    return range(count * int(os.environ.get("TORCHLOOM_EXAMPLES", 1)))


def pixels(shape, dtype):
    if np.dtype(dtype).kind == "f":  # The tolerance is a share of the largest result: keep off 0.
        return (random(*shape) - 3).astype(dtype)
    return np.random.default_rng(shape).integers(-128, 128, shape).astype(dtype)


@dataclass
class Node:
    """The first input has the `symbolic` axes. The others are constants unless they are `fed`."""

    operator: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    opset: int = 22
    outputs: int = 1
    symbolic: tuple = ()
    fed: bool = False

    @property
    def arguments(self):
        return [x for x in self.inputs if x is not None][: None if self.fed else 1]

    def model(self):
        names = ["" if x is None else f"x{n}" for n, x in enumerate(self.inputs)]
        given = [(name, x) for name, x in zip(names, self.inputs) if name]
        results, declared = ["y", "indices"][: self.outputs], []
        for name, x in given[: len(self.arguments)]:
            hidden = self.symbolic if name == "x0" else ()
            shape = [f"size{n}" if n in hidden else size for n, size in enumerate(x.shape)]
            element = helper.np_dtype_to_tensor_dtype(x.dtype)
            declared.append(helper.make_tensor_value_info(name, element, shape))
        graph = helper.make_graph(
            [helper.make_node(self.operator, names, results, **self.attributes)],
            "main",
            declared,
            list(map(helper.make_empty_tensor_value_info, results)),
            [onnx.numpy_helper.from_array(x, name) for name, x in given[len(declared) :]],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def ours(self, backend="native"):
        return run(compiled(self.model(), backend=backend), self.arguments)

    def reference(self):
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(self.model())
        with warnings.catch_warnings(action="ignore"):
            return evaluator.run(None, dict(zip(evaluator.input_names, self.arguments)))

    def __repr__(self):
        x, *others = self.inputs
        small = [y if y is None else y.tolist() if y.size < 12 else y.shape for y in others]
        form = f"symbolic={self.symbolic} fed={self.fed} outputs={self.outputs}"
        return f"{self.operator}({x.dtype}{list(x.shape)}, {small}, {self.attributes}) {form}"
