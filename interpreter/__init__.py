"""Executes linalg and loops IR with NumPy, checking every access. It shares nothing with LLVM."""

from torchloom.interpreter import arithmetic, external, loops, tensors
from torchloom.interpreter.core import Interpreter, InterpreterError
from torchloom.interpreter.executable import InterpretedExecutable

__all__ = [
    "InterpretedExecutable",
    "Interpreter",
    "InterpreterError",
    "arithmetic",
    "external",
    "loops",
    "tensors",
]
