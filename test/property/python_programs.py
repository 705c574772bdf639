"""Random Python programs that are hard to capture, and calls for them.

Every variable is a batch of three-channel images. Values stay positive, so no sum cancels and the
ordinary tolerance holds.
"""

import random
from dataclasses import dataclass
from textwrap import indent

import torch

PREAMBLE = """\
import math

import torch
import torch.nn.functional as F

WEIGHT = torch.linspace(0.1, 0.3, 36).view(3, 3, 2, 2)


class Model(torch.nn.Module):
"""

# In a template `t` and `u` are tensors, `size` is a size of one, `length` and `ratio` are an int
# and a float computed from sizes, `axis` is 0, 2 or 3, `k` is 2 or 3, and `n` is a likely size.
SIZES = [
    *["{t}.shape[{axis}]"] * 5,
    "{t}.size(-1)",
    "{t}.squeeze({axis}).shape[-2]",
    "{t}[:, :, {k}:].shape[2]",
    "{t}[..., ::{k}].shape[3]",
]
LENGTHS = [
    "{size}",
    "{size} // {k}",
    "({size} + 1) // {k}",
    "{size} % {k} + 1",
    "-{size} % 4",
    "abs({size} - {n})",
    "min({size}, {n})",
    "max({size} - {k}, 1)",
    "max({size}, {size})",
    "torch.sym_min({size}, {size})",
    "torch.sym_max({size} - {n}, 1)",
    "int({ratio})",
    "torch.sym_int({ratio})",
    "round({ratio})",
    "math.ceil({ratio})",
    "math.floor({ratio})",
]
RATIOS = [
    "{size} / {k}",
    "{size} * 0.7",
    "{size} * 1.5",
    "{size} / {size}",
    "{n} * {size} / ({size} + 1)",
    "{t}.shape[2] * min({n} / {t}.shape[2], {n} / {t}.shape[3])",
]
CONDITIONS = [
    *["{size} == 1", "{size} == 0", "{size} > 1", "{size} != 1"] * 2,
    "{t}.numel()",
    "not {t}.numel()",
    "{t}.numel() > {n} * 20",
    "len({t})",
    "{t}.squeeze().dim() == 4",
    "{t}.shape[2] > {t}.shape[3]",
    "{t}.shape[2:] == {u}.shape[2:]",
    "{size} <= {size}",
    "{size} != {size}",
    "{size} >= {n}",
    "{size} % {k}",
    "{size} % {k} == 0",
    "{length} < {n}",
    "{length} == {length}",
    "{ratio} > {k}",
    "{ratio} <= {ratio}",
    "{t}.shape[3] / {t}.shape[2] < 1.25",
    "1 < {size} < {n}",
    "{size} > {k} and {size} % 2 == 1",
    "{size} < 2 or {size} > {n}",
]
COMPUTED = [
    "{t} + {length}",
    "{t} * ({ratio} + 1)",
    "{t} + {u}.mean((0, 2, 3), keepdim=True)",
    "{t} + {u}",
    "{t} * {u}[:1, :, :1]",
    "{t} + torch.arange({t}.shape[3])",
    "{t}.sum({axis}, keepdim=True)",
    "{t}.amax({axis}, keepdim=True)",
    "{t}.flip({axis})",
    "{t}.roll({length}, {axis})",
    "{t}.new_ones(1, 3, {length}, 2)",
    "torch.cat([{t}, {t} + 1], {axis})",
    "torch.cat([{t}, {t}[:, :, 1:{n}]], 2)",
    "F.pad({t}, (0, {length}, 1, 0), value=1.0)",
    "F.avg_pool2d({t}, 2)",
    "F.max_pool2d({t}, 2, {k}, ceil_mode=True)",
    "F.adaptive_avg_pool2d({t}, ({k}, 1))",
    "F.conv2d({t}, WEIGHT, stride={k})",
    "F.conv2d({t}, WEIGHT, padding=1)",
    "F.interpolate({t}, ({length}, {k}))",
    "F.interpolate({t}, ({k}, {length}), mode='bilinear')",
    "F.interpolate({t}, scale_factor=0.5 * {k})",
]
DECOMPOSED = [  # by PyTorch, which adds guards of its own
    "torch.rot90({t}, 1, (2, 3))",
    "torch.logaddexp({t}, {t}.flip(3))",
    "torch.dstack([{t}, {t}])",
    "torch.nansum({t}, {axis}, keepdim=True)",
    "torch.aminmax({t}, dim={axis}, keepdim=True).max",
    "F.channel_shuffle({t}, 3)",
]
VIEWS = [  # Some of them copy, by the layout and the sizes.
    "{t}[:, :, 1:]",
    "{t}[..., :-1]",
    "{t}[:, :, :{n}]",
    "{t}[..., ::{k}]",
    "{t}[..., :{length}]",
    "{t}[:, :, {length}:]",
    "{t}[-1:]",
    "{t}.mT",
    "{t}.chunk(2, {axis})[-1]",
    "{t}.contiguous()",
    "{t}.contiguous(memory_format=torch.channels_last)",
    "{t}.flatten(2).unsqueeze(2)",
    "{t}.reshape(len({t}), 3, {t}.shape[3], {t}.shape[2])",
    "{t}.reshape(1, 3, -1, {t}.shape[3])",
]
WRITES = [
    "{t} += 1",
    "{t}.mul_({size} + 1)",
    "{t}[..., 0] = 5",
    "{t}[:, :, {length}:].add_(2)",
    "{t}.mT[:, 1].mul_(2)",
    "{t}.squeeze().add_(1)",
    "{t}.view(-1)[::2] += 1",
    "{t}.reshape(-1).add_(1)",
    "{t}.flatten(2).mul_(2)",
    "{t}.flatten(0, 1).mul_(2)",
    "{t}[..., 1:].flatten(2).add_(3)",
    "{t}.contiguous().add_(1)",
]
RESULTS = [
    *["{last}"] * 3,
    "{last}.squeeze()",
    "{last}, {t}",
    "{last}, {last}.flatten(1), {t}",
    "[{last}, ({t}[:, 0], {length})]",
    "{{'image': {last}, 'size': ({size}, {ratio}), 'other': {t}}}",
]
# The parameters, the line that unpacks them, and how to pack the tensors into arguments.
SIGNATURES = [
    *[("x", None, lambda x: (x,))] * 3,
    ("x, y", None, lambda x, y: (x, y)),
    ("pair", "x, y = pair", lambda x, y: ([x, y],)),
    ("batch", "x, y = batch['x'], batch['y'][0]", lambda x, y: ({"x": x, "y": (y,)},)),
]
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    # As a decoder gives it: the stride of a batch of one is not that of `channels_last`.
    "permuted": lambda x: (
        x[0].permute(1, 2, 0).contiguous().permute(2, 0, 1)[None]
        if len(x) == 1
        else x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    ),
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.cat([x, x, x], 3)[..., x.shape[3] : 2 * x.shape[3]],
}
CALLS = 16


class _Writer:
    """Fills templates. A size is drawn anew wherever it is named, a tensor once for a template."""

    def __init__(self, rng, inputs):
        self.rng, self.tensors = rng, list(inputs)
        self.read_only = set() if rng.random() < 0.15 else set(inputs)  # and what may alias them

    def tensor(self):
        return self.rng.choice([*self.tensors, self.tensors[-1]])

    def fill(self, templates, t=None):
        rng, writer = self.rng, self

        class Fields(dict):
            def __missing__(self, name):
                text = writer.fill({"size": SIZES, "length": LENGTHS, "ratio": RATIOS}[name])
                return text if name == "size" else f"({text})"

        fields = Fields(t=t or self.tensor(), u=self.tensor(), last=self.tensors[-1])
        fields.update(axis=rng.choice([0, 2, 2, 3, 3]), k=rng.randint(2, 3), n=rng.randint(3, 8))
        return rng.choice(templates).format_map(fields)

    def assignment(self, name):
        kind = self.rng.choices([COMPUTED, VIEWS, DECOMPOSED], [10, 6, 1])[0]
        source = self.rng.choice([self.tensors[-1], self.tensor()])
        if kind is VIEWS and source in self.read_only:
            self.read_only.add(name)
        return f"{name} = {self.fill(kind, source)}"

    def write(self):
        if (target := self.tensor()) in self.read_only:
            return f"{target} = {target} * 2\n{self.fill(WRITES, target)}"
        return self.fill(WRITES, target)

    def step(self, kind):
        name = "abcdefgh"[len(self.tensors)]
        if kind == "write":
            return self.write()
        if kind == "break":
            return "torch._dynamo.graph_break()"
        if kind == "conditional write":
            return f"if {self.fill(CONDITIONS)}:\n{indent(self.write(), '    ')}"
        if kind == "branch":
            arms = [self.assignment(name), f"{name} = {self.tensors[-1]} + 3"]
            self.rng.shuffle(arms)
            text = f"if {self.fill(CONDITIONS)}:\n    {arms[0]}\nelse:\n    {arms[1]}"
        else:
            text = self.assignment(name)
        self.tensors.append(name)
        return text

    def body(self):
        rng = self.rng
        odds = {"assignment": 3, "branch": 4, "write": 2, "conditional write": 1}
        kinds = [rng.choice(["assignment", "assignment", "branch"])]
        kinds += rng.choices(list(odds), list(odds.values()), k=rng.randint(1, 2))
        if rng.random() < 0.2:
            kinds.insert(rng.randrange(1, len(kinds)), "break")
        return [*map(self.step, kinds), f"return {self.fill(RESULTS)}"]


@dataclass(frozen=True)
class Call:
    shapes: tuple
    layout: str

    def tensors(self):
        """New ones each time, with the same values."""
        generator = torch.Generator().manual_seed(0)
        return [LAYOUTS[self.layout](torch.rand(s, generator=generator) + 1) for s in self.shapes]

    def __str__(self):
        return " ".join(["x".join(map(str, shape)) for shape in self.shapes] + [self.layout])


@dataclass(frozen=True)
class PythonProgram:
    source: str
    pack: object
    dynamic_axes: tuple
    calls: tuple  # Eager accepts the first, which is the example.

    def model(self, path="<generated>"):
        scope = {"__name__": "generated"}
        exec(compile(self.source, str(path), "exec"), scope)
        return scope["Model"]()

    def dynamic_shapes(self):
        return self.pack(
            *(dict.fromkeys(self.dynamic_axes, torch.export.Dim.AUTO) for _ in self.calls[0].shapes)
        )


def _calls(rng, count, axes):
    """The example, and then calls in which a few sizes change, often to 0 or 1."""
    layout = rng.choice(["contiguous", *LAYOUTS])
    are_alike = rng.random() < 0.5

    def call(draw_shape, layout):
        shapes = [tuple(draw_shape(n)) for n in range(count)]
        return Call(tuple(shapes[:1] * count if are_alike else shapes), layout)

    def first_shape(_):
        return rng.randint(2, 3) if 0 in axes else 1, 3, rng.randint(3, 10), rng.randint(3, 10)

    def later_shape(n):
        shape = list(example.shapes[n])
        for axis in axes:
            if rng.random() < 0.6:
                shape[axis] = rng.randint(2, 12 if axis else 5)
        if rng.random() < 0.45:
            shape[rng.choice(axes)] = rng.choice([0, 1, 1])
        return shape

    example = call(first_shape, layout)
    layouts = [layout if rng.random() < 0.85 else rng.choice([*LAYOUTS]) for _ in range(CALLS)]
    return tuple(dict.fromkeys([example, *(call(later_shape, each) for each in layouts)]))


def generate(seed):
    rng = random.Random(seed)
    while True:
        parameters, unpacking, pack = rng.choice(SIGNATURES)
        inputs = ["x"] if parameters == "x" else ["y", "x"]
        lines = [*filter(None, [unpacking]), *_Writer(rng, inputs).body()]
        forward = f"def forward(self, {parameters}):\n" + indent("\n".join(lines), "    ")
        axes = rng.choice([(0,), (2, 3), (2, 3), (0, 2, 3), (0, 2, 3)])
        calls = _calls(rng, len(inputs), axes)
        program = PythonProgram(PREAMBLE + indent(forward, "    ") + "\n", pack, axes, calls)
        try:
            program.model()(*pack(*calls[0].tensors()))
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            continue
        return program
