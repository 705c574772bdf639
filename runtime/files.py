"""Writes files so that a reader finds either the old content or all of the new."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from torchloom.base.errors import Diagnostic, TorchloomError


@contextmanager
def atomic_write(path: str | os.PathLike[str], is_durable: bool = True) -> Iterator[BinaryIO]:
    final = Path(os.path.realpath(path))  # Replace a link's target, not the link.
    try:
        if os.fspath(path).endswith(os.sep) or (os.path.exists(path) and not os.path.isfile(path)):
            with open(path, "wb") as file:  # A pipe or a device cannot be replaced; a folder fails.
                yield file
            return
        with (temporary := final.parent / f".{uuid.uuid4().hex}.part").open("xb") as file:
            try:
                if final.exists():
                    shutil.copymode(final, temporary)
                yield file
                file.flush()
                if is_durable:
                    os.fsync(file.fileno())
                temporary.replace(final)
            finally:
                temporary.unlink(missing_ok=True)
    except OSError as error:
        diagnostic = Diagnostic(f"cannot write it: {error.strerror or error}", str(path))
        raise TorchloomError(diagnostic) from None
