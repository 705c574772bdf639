"""A compiled program."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol

from torchloom.errors import InputError
from torchloom.runtime.arrays import NUMPY, NumpyArrays, kind_of, scalar_array, torch_tensors
from torchloom.runtime.nesting import Calling, Leaf, fill
from torchloom.runtime.signature import Signature, describe


class Executable(Protocol):
    signature: Signature

    def run(self, inputs: Sequence[tuple[Any, int]], arrays: NumpyArrays) -> list[Any]: ...


class Program:
    """Call it like the model that it was compiled from, from any number of threads.

    Results are NumPy arrays if all tensor arguments are, and torch tensors otherwise.
    """

    def __init__(self, executable: Executable, calling: Calling) -> None:
        self._executable, self._calling = executable, calling
        self._inputs, outputs = executable.signature.inputs, executable.signature.outputs
        self._is_flat = list(calling.parameters.values()) == list(
            map(Leaf, range(len(self._inputs)))
        )
        self._scalars = [n for n, spec in enumerate(outputs) if spec.is_scalar]
        self._takes_tensors = not all(spec.is_scalar for spec in self._inputs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        specs = self._inputs
        is_flat = self._is_flat and len(args) == len(specs) and not kwargs
        leaves = args if is_flat else self._calling.flatten(args, kwargs, len(specs))
        arrays = NUMPY if self._takes_tensors or "torch" not in sys.modules else torch_tensors()
        inputs = []
        for x, spec in zip(leaves, specs):
            x = scalar_array(x, spec) if spec.is_scalar else x
            if (kind := kind_of(x, spec)) is not NUMPY:
                arrays = kind
            inputs.append(kind.dense(x, spec))
        try:
            results = self._executable.run(inputs, arrays)
        except InputError as error:
            given = (
                f"{spec.name} = {x.item() if spec.is_scalar else describe(spec.dtype, x.shape)}"
                for (x, _), spec in zip(inputs, specs)
            )
            raise InputError(f"{error} (called with {', '.join(given)})") from None
        for n in self._scalars:
            results[n] = results[n].item()
        return fill(self._calling.result, results)

    def __deepcopy__(self, memo: Any) -> "Program":
        return self  # It never changes.

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec}" for spec in self._inputs)
        outputs = ", ".join(map(str, self._executable.signature.outputs))
        return f"<torchloom.Program ({inputs}) -> {outputs}>"
