"""A large torch result behaves as eager's does, though its memory is used again."""

import io
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

import torchloom

X = torch.arange(1_100_000.0)


@pytest.fixture(scope="module")
def program():
    return torchloom.compile(lambda x: x + 1, X, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def overwrite_spares(program):
    return [program(-X) for _ in range(3)]


def test_a_dropped_results_storage_is_used_again(program):
    held = overwrite_spares(program)
    storage = weakref.ref(held.pop().untyped_storage())
    assert program(X).untyped_storage() is storage()


def test_at_most_two_are_kept_and_none_beyond_the_program():
    program = torchloom.compile(lambda x: x + 1, X)
    results = [program(X) for _ in range(5)]
    storages = [weakref.ref(result.untyped_storage()) for result in results]
    del results[1:]
    assert sum(storage() is not None for storage in storages[1:]) == 2
    del program
    assert [storage() is not None for storage in storages] == [True] + [False] * 4


KEEPERS = {
    "view": lambda y: y[:],
    "detached": lambda y: y.detach(),
    "array": lambda y: y.numpy(),
    "storage": lambda y: y.untyped_storage(),
    "dlpack": lambda y: torch.from_dlpack(y),
    "parameter": torch.nn.Parameter,
    "shared": lambda y: y.share_memory_().detach(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", KEEPERS)
def test_memory_is_not_used_again_while_anything_refers_to_it(program, name, mode):
    with mode():
        kept = KEEPERS[name](program(X))
        overwrite_spares(program)
    kept = torch.empty(0).set_(kept) if name == "storage" else torch.as_tensor(kept)
    assert torch.equal(kept, X + 1)


def test_memory_that_a_backward_pass_needs_is_not_used_again(program):
    weight = torch.ones_like(X, requires_grad=True)
    loss = (program(X) * weight).sum()
    overwrite_spares(program)
    loss.backward()
    assert torch.equal(weight.grad, X + 1)


CHANGES = {
    "nothing": lambda y: y,
    "grown": lambda y: y.resize_(300_000),
    "freed": lambda y: y.untyped_storage().resize_(0),
    "shared": lambda y: y.share_memory_(),
    "array": lambda y: y.numpy(),
}


@pytest.mark.parametrize("through_an_alias", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_result_can_be_resized_whatever_became_of_earlier_ones(program, name, through_an_alias):
    for _ in range(3):
        CHANGES[name](program(X).detach() if through_an_alias else program(X))
    for result in [program(X) for _ in range(3)]:
        assert not result.is_shared()
        assert torch.equal(result.resize_(2, len(X))[0], X + 1)
        assert torch.equal(torch.cat([X, X, X], out=result.resize_(0)), X.repeat(3))


def test_a_saved_result_holds_nothing_of_an_earlier_one(program):
    overwrite_spares(program)
    torch.save(program(X[:80_000]), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert torch.equal(loaded, X[:80_000] + 1)
    assert loaded.untyped_storage().nbytes() == loaded.nbytes


def test_results_of_a_worker_are_not_overwritten_by_its_later_calls(program):
    inputs = [X * n for n in range(8)]
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
    results = list(DataLoader(inputs, None, collate_fn=program, **options))
    assert torch.equal(torch.stack(results), torch.stack(inputs) + 1)
