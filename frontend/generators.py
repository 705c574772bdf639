"""The random generators of Python and NumPy, whose draws a trace takes for constants."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

# Words of a Mersenne Twister's state that it tempers to all zeros, and to all ones.
EXTREMES = 0, 0x12DD9BB3
# Only so many words are forced: rejection sampling would never get past an endless run.
_FORCED_WORDS = 512


def is_generator(x: Any) -> bool:
    kinds = random.Random, np.random.RandomState, np.random.Generator
    return isinstance(x, kinds) and not isinstance(x, random.SystemRandom)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def has_moved(generator: Any, state: Any) -> bool:
    with np.printoptions(threshold=2**31):
        return repr(state_of(generator)) != repr(state)


def can_be_forced(generator: Any) -> bool:
    return isinstance(generator, random.Random) or state_of(generator)["bit_generator"] == "MT19937"


@contextmanager
def forced(generators: Iterable[Any], word: int) -> Iterator[None]:
    """Their next draws are the least or the greatest there are, so even a rare branch is taken."""
    saved = [(generator, state_of(generator)) for generator in generators]
    try:
        for generator, state in saved:
            if isinstance(generator, random.Random):
                version, (*words, _), _ = state
                state = version, (*[word] * _FORCED_WORDS, *words[_FORCED_WORDS:], 0), None
            else:
                words = [*[word] * _FORCED_WORDS, *state["state"]["key"][_FORCED_WORDS:]]
                state = state | {"state": {"key": np.array(words, np.uint32), "pos": 0}}
            set_state(generator, state)
        yield
    finally:
        for generator, state in saved:
            set_state(generator, state)
