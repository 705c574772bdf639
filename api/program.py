"""A compiled program. It imports the compiler only if it must be compiled again."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchloom.base.errors import CompileError, InputError, LoadError, TorchloomError
from torchloom.base.options import path_error
from torchloom.runtime import saved
from torchloom.runtime.arrays import NUMPY, kind_of, scalar_array, torch_tensors
from torchloom.runtime.builds import Build, Executable, native_build
from torchloom.runtime.calling import Calling
from torchloom.runtime.dependence import Selection
from torchloom.runtime.files import atomic_write
from torchloom.runtime.nesting import filler
from torchloom.runtime.saved import Gradients, MachineCode, Saved, Source, obstacle_to_loading
from torchloom.runtime.signature import TensorSpec, describe
from torchloom.runtime.templates import Classes

_Filler = Callable[[Sequence[Any]], Any]


class Program:
    """Call it like the model that it was compiled from, from any number of threads.

    Results are NumPy arrays if all tensor arguments are, and torch tensors otherwise.
    """

    def __init__(
        self,
        executable: Executable,
        calling: Calling,
        source: Source | None = None,
        code: MachineCode | None = None,
        backend: str = "native",
        threads: int | None = None,
    ) -> None:
        self._executable, self._calling, self._signature = executable, calling, executable.signature
        self._source, self._code, self._options = source, code, (backend, threads)
        self._inputs, outputs = executable.signature.inputs, executable.signature.outputs
        # What makes the result of the flat results, for each list of types of flat arguments
        self._fillers: dict[tuple[type, ...], _Filler] = {}
        self._plain_count = len(self._inputs) if calling.is_plain else None
        self._fill = filler(calling.result)
        self._tensors: Any = getattr(executable, "tensors", None)  # on a device
        # `repeat` skips all checks, so it is not for a program that requires layouts.
        self._repeat = None if calling.laid_out else getattr(executable, "repeat", None)
        self._scalars = [n for n, spec in enumerate(outputs) if spec.is_scalar]
        self._takes_tensors = not all(spec.is_scalar for spec in self._inputs)
        self._may_warn = any(spec.dtype.is_float for spec in outputs)  # of a lost gradient
        if sys.modules.get("torch"):  # Dynamo would trace the checks and the callback, and fail.
            from torchloom.base.torch_calls import hide_from_dynamo

            hide_from_dynamo(Program.__call__)

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What a call must satisfy beyond the dtypes and static sizes, each with its line."""
        return self._calling.assumptions

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == self._plain_count and not kwargs:
            return self._fill(self._run(args))
        leaves: Sequence[Any] = args
        fill = None if kwargs else self._fillers.get(tuple(map(type, args)))
        if fill is None:
            leaves, fill = self._flatten(args, kwargs)
        return fill(self._run(leaves))

    def _run(self, leaves: Sequence[Any]) -> Sequence[Any]:
        """From the flat arguments to the flat results."""
        try:
            results = self._repeat and self._repeat(leaves)
        except InputError as error:
            raise self._with_arguments(error, leaves) from None
        if results is None:
            results = self._check_and_run(leaves)
        for n in self._scalars:
            results[n] = results[n].item()
        return results

    def _flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], _Filler]:
        leaves = self._calling.flatten(args, kwargs, len(self._inputs))
        fill = filler(self._calling.result_for(leaves))
        if self._calling.is_flat and not kwargs:
            self._fillers[tuple(map(type, args))] = fill
        return leaves, fill

    def _check_and_run(self, leaves: Sequence[Any]) -> list[Any]:
        arrays = NUMPY if self._takes_tensors or "torch" not in sys.modules else torch_tensors()
        inputs = []
        for x, spec in zip(leaves, self._inputs):
            x = scalar_array(x, spec) if spec.is_scalar else x
            if (kind := kind_of(x, spec)) is not NUMPY:
                arrays = kind = self._tensors or kind
                if self._may_warn and x.requires_grad:  # type: ignore[union-attr]
                    self._warn_of_gradient(spec.name)
            inputs.append(kind.laid_out(x, spec))
        for layout in self._calling.laid_out:
            layout.check(leaves[layout.position])
        try:
            return self._executable.run(inputs, arrays)
        except InputError as error:
            raise self._with_arguments(error, [x for x, _ in inputs]) from None

    def _with_arguments(self, error: InputError, inputs: Sequence[Any]) -> InputError:
        def shown(x: Any, spec: TensorSpec) -> object:
            return np.asarray(x).item() if spec.is_scalar else describe(spec.dtype, x.shape)

        given = (f"{spec.name} = {shown(x, spec)}" for x, spec in zip(inputs, self._inputs))
        return InputError(f"{error} (called with {', '.join(given)})")

    def _warn_of_gradient(self, name: str) -> None:
        if sys.modules["torch"].is_grad_enabled():
            self._may_warn = False
            warnings.warn(
                f"{name} requires a gradient, but a torchloom program's results carry none; "
                "detach it, or compile with gradients=True",
                stacklevel=5,
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for `torchloom.load`: all of it, or else nothing."""
        if message := path_error(path):
            raise TorchloomError(f"cannot save the program: {message}")
        contents = self._saved()
        with atomic_write(path) as file:
            saved.write(file, contents)

    def _saved(self) -> Saved:
        assert self._source is not None
        if self._code is None:
            from torchloom.driver.compilation import compile_source

            self._code = compile_source(self._source, self._calling, "native", None).code
        assert self._code is not None
        return Saved(self._source, self._calling, self._code)

    def __reduce__(self) -> Any:
        classes = saved.write(file := io.BytesIO(), self._saved())
        return unpickle, (file.getvalue(), classes, *self._options)

    def __copy__(self) -> "Program":
        return self

    def __deepcopy__(self, memo: Any) -> "Program":
        return self  # It never changes.

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec}" for spec in self._inputs)
        outputs = ", ".join(map(str, self._signature.outputs))
        return f"<torchloom.Program ({inputs}) -> {outputs or None}>"


class DifferentiableProgram(Program):
    """Its results carry gradients to its arguments, by a backward program for each selection."""

    def __init__(self, build: Build, gradients: Gradients, programs: dict[Selection, Program]):
        super().__init__(*build)
        self._dependence, self._backward_source, _ = gradients
        self._backward_programs, self._may_warn = programs, False

    def _run(self, leaves: Sequence[Any]) -> Sequence[Any]:
        if "torch" not in sys.modules:
            return super()._run(leaves)
        from torchloom.backward import ProgramCall, wanting_gradients

        if not (wanted := wanting_gradients(leaves)):
            return super()._run(leaves)
        if lacking := set(wanted).difference(self._dependence.arguments):
            self._check_and_run(leaves)  # It may be that the argument is no float at all.
            name, reason = self._inputs[min(lacking)].name, self._dependence.obstacle
            raise InputError(
                f"{name} requires a gradient, but the program has none for it: {reason}"
            )
        passes = self._dependence, super()._run, self._backward_program
        results: Sequence[Any] = ProgramCall.apply(passes, wanted, *leaves)
        return results

    def _backward_program(self, selection: Selection) -> Program:
        if selection not in self._backward_programs:
            from torchloom.driver.gradients import compile_backward

            source, dependence = self._backward_source, self._dependence
            build = compile_backward(source, dependence, selection, *self._options)
            self._backward_programs.setdefault(selection, Program(*build))
        return self._backward_programs[selection]

    def _saved(self) -> Saved:
        programs = {key: x._saved() for key, x in list(self._backward_programs.items())}
        gradients = Gradients(self._dependence, self._backward_source, programs)
        return super()._saved()._replace(gradients=gradients)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, with gradients>"


def unpickle(data: bytes, classes: Classes, backend: str, threads: int | None) -> Program:
    """Pickles name this function, so it stays as it is."""
    name = "the pickled program"
    return revive(saved.read(io.BytesIO(data), name, classes), name, backend, threads)


def revive(stored: Saved, name: str, backend: str, threads: int | None) -> Program:
    build = _build(stored, name, backend, threads)
    if (gradients := stored.gradients) is None:
        return Program(*build)
    # Backward programs that cannot run here are compiled anew when they are needed.
    programs = {
        selection: Program(*_build(program, name, backend, threads))
        for selection, program in gradients.programs.items()
        if backend == "native" and obstacle_to_loading(program) is None
    }
    return DifferentiableProgram(build, gradients, programs)


def _build(stored: Saved, name: str, backend: str, threads: int | None) -> Build:
    obstacle = obstacle_to_loading(stored)
    if backend == "native" and obstacle is None:
        try:
            return native_build(stored.code, stored.calling, threads, stored.source)
        except CompileError as error:
            raise LoadError(name, str(error)) from error
    reason = obstacle if backend == "native" else f"the {backend} back end was asked for"
    try:
        from torchloom.driver.compilation import compile_source
    except ImportError as error:
        advice = f"compiling it anew needs {error.name}, which is not installed"
        raise LoadError(name, f"{reason}; {advice}") from error
    if backend == "native":
        warnings.warn(f"{name}: {reason}; compiling it anew", stacklevel=4)
    try:
        return compile_source(stored.source, stored.calling, backend, threads)
    except CompileError as error:
        raise LoadError(name, f"{reason}; compiling it anew failed: {error}") from error
