"""Small models in the QDQ format, and what a target makes of them."""

import re
import tempfile
from pathlib import Path

import numpy as np
from onnx_harness import onnx, parsed

from torchloom.base.target import TARGETS, obstacle_to_running
from torchloom.compiler import build_program
from torchloom.dialects.loom import PREPARE
from torchloom.dialects.printer import to_text
from torchloom.dialects.targets import set_target
from torchloom.driver import pipelines
from torchloom.driver.compilation import import_entry


def bytes_(*shape, dtype=np.uint8, most=None, seed=0):
    """A quarter of them are extremes, where a sum that saturates would show."""
    rng, limits = np.random.default_rng([seed, *shape]), np.iinfo(dtype)
    low, high = (limits.min, limits.max) if most is None else (max(-most, limits.min), most)
    return np.clip(rng.integers(low - 40, high + 41, shape), low, high).astype(dtype)


class Graph:
    """Each method adds nodes, and gives the name of their result."""

    def __init__(self, dtype=np.uint8):
        self.dtype, self.parameters, self.nodes, self.weights = dtype, [], [], {}
        self.scales = {}

    def __call__(self, operator, *inputs, **attributes):
        name = f"v{len(self.nodes)}"
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        listed = ", ".join(f"{k} = {v!r}".replace("'", '"') for k, v in attributes.items())
        self.nodes.append(
            f"{name} = {operator} {f'<{listed}>' * bool(listed)} ({', '.join(names)})"
        )
        return name

    def constant(self, array):
        self.weights[name := f"c{len(self.weights)}"] = np.asarray(array)
        return name

    def parameter(self, *shape):
        name = f"x{len(self.parameters)}"
        self.parameters.append(f"{np.dtype(self.dtype)}[{','.join(map(str, shape))}] {name}")
        return name

    def _zero(self, steps_above_lowest):
        return np.array(np.iinfo(self.dtype).min + steps_above_lowest, self.dtype)

    def floats(self, x, scale=0.02, zero=131):
        self.scales[name := self("DequantizeLinear", x, np.float32(scale), self._zero(zero))] = (
            scale
        )
        return name

    def input(self, *shape, scale=0.02, zero=131):
        return self.floats(self.parameter(*shape), scale, zero)

    def integers(self, x, scale=0.05, zero=120):
        return self("QuantizeLinear", x, np.float32(scale), self._zero(zero))

    def rounded(self, x, scale=0.05, zero=120):
        return self.floats(self.integers(x, scale, zero), scale, zero)

    def weight(self, *shape, axis=0, dtype=np.int8, zeros=None):
        """With a scale for each filter, such that results are about as large as inputs."""
        count = shape[axis]
        scale = (np.linspace(0.5, 1.5, count) / 80 * (count / np.prod(shape)) ** 0.5).astype("f")
        zeros = np.zeros(count, dtype) if zeros is None else np.resize(zeros, count).astype(dtype)
        elements = bytes_(*shape, dtype=dtype, seed=len(self.nodes))
        self.scales[name := self("DequantizeLinear", elements, scale, zeros, axis=axis)] = scale
        return name

    def bias(self, x, weight):
        scale = np.float32(self.scales[x]) * self.scales[weight]
        steps = np.linspace(-3000, 5000, len(scale)).astype(np.int32)
        return self("DequantizeLinear", steps, scale, axis=0)

    def conv(self, x, *shape, **attributes):
        return self("Conv", x, weight := self.weight(*shape), self.bias(x, weight), **attributes)

    def model(self, *results):
        signature = f"({', '.join(self.parameters)}) => ({', '.join(results)})"
        return parsed(f"{signature} {{ {' '.join(self.nodes)} }}", 21, **self.weights)


class Lowered:
    """A model as a target runs it: natively if this machine can, and else in the interpreter."""

    def __init__(self, model, target=None, backend=None):
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, path := Path(folder, "model.onnx"))
            module, calling = import_entry(path, None, None)
        set_target(module, target)
        pipelines.run(module, pipelines.TO_LOOM, pipelines.TO_PLANS)
        self.kernels = to_text(module, weights={})
        pipelines.run(module, *pipelines.AFTER_PLANS)
        self.module, self.loops = module, to_text(module, weights={})
        is_foreign = target and obstacle_to_running(
            TARGETS[target].triple, TARGETS[target].features
        )
        backend = backend or ("interpreter" if is_foreign else "native")
        self.program = build_program(module, calling, backend)

    @property
    def stored(self):
        """The element type of each kernel's results."""
        results = re.findall(
            r"scf\.execute_region -> \((.*)\)", self.kernels.partition(f"@{PREPARE}")[0]
        )
        return [dtype for types in results for dtype in re.findall(r"(\w\d+)>", types)]

    @property
    def products(self):
        """The element types of each product's input, weights and sums."""
        lines = re.findall(r"loom\.convolution.*", self.kernels)
        types = (re.findall(r"x(\w\d+)>", line) for line in lines)
        return [(own[0], own[1], own[-1]) for own in types]
