"""What the library's code and its header agree on."""

from dataclasses import dataclass

from torchloom.base.target import Target
from torchloom.runtime.abi import FrameLayout
from torchloom.runtime.signature import Signature

FUNCTIONS = ("create", "run", "message", "destroy")

# Return codes. Every later one says that the inputs do not fit the program.
OK, NULL_ARGUMENT, OUT_OF_MEMORY, FIRST_BAD_INPUT = range(4)
OLD_PROCESSOR = -2  # -1 is reserved for callers, to mean "no code".


@dataclass(frozen=True)
class Interface:
    name: str
    signature: Signature
    layout: FrameLayout
    target: Target

    @property
    def rank(self) -> int:
        """The length of a tensor's `shape`."""
        return max([1, *(len(x.sizes) for x in (*self.signature.inputs, *self.signature.outputs))])

    @property
    def first_check(self) -> int:
        """The return code of the program's first check.

        The codes before it are one for each input.
        """
        return FIRST_BAD_INPUT + len(self.signature.inputs)

    @property
    def messages(self) -> dict[int, str]:
        """By return code."""
        shapes = (f"expected {spec} for {spec.name}" for spec in self.signature.inputs)
        general = ("success", "a pointer is null", "out of memory")
        too_old = (
            f"the library needs a processor of level {self.target.name}, and this one is older"
        )
        return {
            OLD_PROCESSOR: too_old,
            **dict(enumerate([*general, *shapes, *self.layout.messages])),
        }
