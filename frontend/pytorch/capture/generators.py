"""Controls the random generators of Python and NumPy, whose numbers a trace takes for constants."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from torchloom.base.torch_internals import patched

# The ends of the range come first, because a rare branch lies at one of them.
QUANTILES = 0, 1, 0.15, 0.3, 0.45, 0.6, 0.75, 0.9
# Only this many words are forced, because rejection sampling would loop on an endless run.
_FORCED_WORDS = 512


def is_generator(x: Any) -> bool:
    kinds = random.Random, np.random.RandomState, np.random.Generator
    return isinstance(x, kinds) and not isinstance(x, random.SystemRandom)


def state_of(generator: Any) -> str:
    """The generator's state, in a form that is only good for comparing."""
    if isinstance(generator, random.Random):
        return repr(generator.getstate())
    is_legacy = isinstance(generator, np.random.RandomState)
    with np.printoptions(threshold=2**31):
        return repr(generator.get_state(False) if is_legacy else generator.bit_generator.state)


def _word_for(quantile: float) -> int:
    """The Mersenne Twister state word whose tempered output is at this quantile of the range."""
    word = round(quantile * 0xFFFFFFFF)
    for shift, mask in (18, -1), (-15, 0xEFC60000), (-7, 0x9D2C5680), (11, -1):
        tempered = word
        for _ in range(5):  # Each iteration recovers `shift` more bits.
            word = tempered ^ ((word >> shift if shift > 0 else word << -shift) & mask)
    return word


class PrivateGenerators:
    """Replacements for the global generators, which other threads may be using."""

    def __init__(self, quantile: float | None) -> None:
        """With a `quantile`, every random number is at that quantile of its range."""
        self.were_used = False
        self._python, self._numpy = random.Random(0), np.random.RandomState(0)
        if quantile is not None:
            version, (*words, _), _ = self._python.getstate()
            words[:_FORCED_WORDS] = [_word_for(quantile)] * _FORCED_WORDS
            self._python.setstate((version, (*words, 0), None))
            self._numpy.set_state(("MT19937", np.array(words, np.uint32), 0, 0, 0.0))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, generator in (random, self._python), (np.random, self._numpy):
                for name in (n for n in module.__all__ if hasattr(generator, n)):
                    stack.enter_context(
                        patched(module, name, partial(self._draw, getattr(generator, name)))
                    )
            yield

    def _draw(self, method: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.were_used = True
        return method(*args, **kwargs)
