"""Executes linalg and loops IR with NumPy, checking every access. It shares nothing with LLVM."""

from torchloom.runtime.interpreter import arithmetic, loops, tensors
from torchloom.runtime.interpreter.core import Interpreter, InterpreterError
from torchloom.runtime.interpreter.executable import InterpretedExecutable

__all__ = [
    "InterpretedExecutable",
    "Interpreter",
    "InterpreterError",
    "arithmetic",
    "loops",
    "tensors",
]
