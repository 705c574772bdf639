"""Random programs around one resize or pool, and their comparison with eager.

The examples are the same on every run. `TORCHLOOM_EXAMPLES=20 pytest test/property` tries twenty
times as many.
"""

import math
import os
from dataclasses import dataclass

import torch
from eager_faults import corrected
from harness import case, integers, randn
from hypothesis import HealthCheck, Phase, reject, settings
from hypothesis import strategies as st
from torch.export import Dim

FLOATS = [torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16]
AROUND_VECTORS = [*range(1, 10), 15, 16, 17, 31, 32, 33]
SEVERAL_TILES = [70, 129, 300, 2100]
MOST_ELEMENTS = 400_000


def seeded(examples, shrink=True):
    return settings(
        max_examples=examples * int(os.environ.get("TORCHLOOM_EXAMPLES", 1)),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.explicit, Phase.generate, *[Phase.shrink] * shrink],
    )


def lists(elements, length):
    return st.lists(elements, min_size=length, max_size=length)


def sizes(rank):
    return lists(st.sampled_from(AROUND_VECTORS + SEVERAL_TILES), rank)


def stored(x, layout):
    """`x` with the same sizes, and its channels moved in memory."""
    if layout == "contiguous":
        return x
    if layout == "hwc":  # Its batch stride makes eager take it for contiguous.
        return x[0].movedim(0, -1).contiguous().movedim(-1, 0)[None]
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def cropped(y):
    return y[..., 1:] if y.ndim < 4 else y[..., :-1, 1:]


# What may be fused with the op, by name: each takes the op and its input.
CONTEXTS = {
    "alone": lambda op, x: op(x),
    "cropped_input": lambda op, x: op(cropped(x)),
    "cropped_output": lambda op, x: [cropped(y) for y in op(x)],
    "every_other_output": lambda op, x: [y[..., ::2] for y in op(x)],
    "last_channel": lambda op, x: [y[:, -1] for y in op(x)],
    "cast_input": lambda op, x: op(x.float()),
    "cast_output": lambda op, x: [y.to(torch.float32) for y in op(x)],
    "computed_input": lambda op, x: op(x * x + x),
    "transposed_input": lambda op, x: op(x.transpose(-1, -2)),
    "concatenated_input": lambda op, x: op(torch.cat([x, x], 1)),
    "concatenated_output": lambda op, x: [torch.cat([y, y + y], 1) for y in op(x)],
}


@dataclass(frozen=True)
class Call:
    """A function of `torch.nn.functional`, with all of its arguments but the input."""

    name: str
    options: dict
    exact: bool = False

    def __call__(self, x):
        result = getattr(torch.nn.functional, self.name)(x, **self.options)
        return result if isinstance(result, tuple) else (result,)


@dataclass(frozen=True)
class Trial:
    """Its `repr` reproduces it. With several `shapes`, the sizes that differ are dynamic."""

    call: Call
    shapes: list
    dtype: torch.dtype
    layout: str = "contiguous"
    holes: bool = False
    context: str = "alone"

    def __call__(self, x):
        return CONTEXTS[self.context](self.call, x)

    def input(self, shape):
        if not self.dtype.is_floating_point:
            low = -128 if self.dtype.is_signed else 0
            return stored(integers(*shape, low=low, high=low + 256, dtype=self.dtype), self.layout)
        # The tolerance is a share of the largest output, so a lone mean must not be near zero.
        x = randn(*shape, dtype=torch.float64) - 3
        if self.holes:
            places = integers(3, high=x.numel(), dtype=torch.int64)
            x.view(-1)[places] = x.new_tensor([math.nan, math.inf, -math.inf])
            x[..., -2:, -2:] = -math.inf
        return stored(x.to(self.dtype), self.layout)

    def is_worth_running(self):
        """Whether it is small enough, eager takes it, and export leaves it dynamic."""
        runs = []
        try:
            for shape in self.shapes:
                x = torch.empty(shape, device="meta")
                if max(y.numel() for y in (x, *self.call(x))) > MOST_ELEMENTS:
                    return False
                tensors = (x, *self.call(x), *corrected(self)(self.input(shape)))
                runs.append([size for y in tensors for size in y.shape])
        except (RuntimeError, ValueError, ZeroDivisionError):
            return False
        # Export takes a size of one in the example for a constant, and a crop makes one of two.
        return all(size[0] > 2 or len(set(size)) == 1 for size in zip(*runs))

    def check(self):
        example, *others = [(self.input(shape),) for shape in self.shapes]
        dynamic = {n: Dim.AUTO for n, axis in enumerate(zip(*self.shapes)) if len(set(axis)) > 1}
        case(
            self,
            *example,
            dynamic=(dynamic,),
            also=others,
            exact=self.call.exact,
            reference=corrected(self),
            backends=("native", "interpreter"),
        ).check()


@st.composite
def trials(draw, call, rank, dtypes):
    batch, channels = st.sampled_from([1, 1, 2, 3]), st.sampled_from([3, 1, 2, 4, 5, 8, 9, 17, 33])
    shapes = [[draw(batch), draw(channels), *draw(sizes(rank))]]
    if draw(st.booleans()):
        axes = draw(st.sampled_from([range(2, rank + 2), [0], [rank + 1], range(rank + 2)]))
        for _ in range(2):
            other = [draw(batch), draw(channels), *draw(sizes(rank))]
            pairs = enumerate(zip(shapes[0], other))
            shapes.append([b if n in axes and a > 2 else a for n, (a, b) in pairs])
    trial = Trial(
        call,
        shapes,
        draw(st.sampled_from(dtypes)),
        draw(st.sampled_from(["contiguous", "channels_last", *["hwc"] * (shapes[0][0] == 1)])),
        draw(st.booleans()),
        draw(st.just("alone") | st.sampled_from(list(CONTEXTS))),
    )
    return trial if trial.is_worth_running() else reject()
