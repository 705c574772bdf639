"""A result's memory is used again, but only once nothing refers to it."""

import pytest

from torchloom import InputError
from torchloom.runtime.memory import Recycler


def test_memory_returns_when_its_last_view_is_gone():
    recycler = Recycler()
    memory, address = recycler.take(1000)
    view = memory[10:].view("int16")
    del memory
    other, other_address = recycler.take(1000)
    assert other_address != address
    del view
    assert recycler.take(900)[1] == address
    assert (len(other), address % 64) == (1000, 0)


def test_a_spare_block_that_is_too_small_is_not_used():
    recycler = Recycler()
    recycler.take(10)
    memory, _ = recycler.take(1 << 24)
    memory[:] = 1
    assert memory.sum() == 1 << 24


def test_an_impossible_size_is_an_input_error():
    with pytest.raises(InputError, match="needs a buffer of"):
        Recycler().take(1 << 62)
