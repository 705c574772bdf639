"""How the error messages of a program's checks begin, so that they can be listed as assumptions."""

ASSUMING = "the model was captured assuming that "
REQUIRES = "the model requires "
# Checks that an op's result has the size that export recorded for it, which nearly always holds.
RECORDED_SIZE = f"{ASSUMING}a size after "


def as_assumption(message: str) -> str:
    """The condition in a check's error message, as `Program.assumptions` lists it."""
    return message.removeprefix(ASSUMING).removeprefix(REQUIRES)
