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
    final = Path(os.path.realpath(path))  # A link stays a link.
    try:
        if os.fspath(path).endswith(os.sep) or (os.path.exists(path) and not os.path.isfile(path)):
            with open(path, "wb") as file:  # A pipe or a device cannot be replaced; a folder fails.
                yield file
            return
        with (draft := final.parent / f".{uuid.uuid4().hex}.part").open("xb") as file:
            try:
                if final.exists():
                    shutil.copymode(final, draft)
                yield file
                file.flush()
                if is_durable:
                    os.fsync(file.fileno())
                draft.replace(final)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        fault = Diagnostic(f"cannot write it: {error.strerror or error}", str(path))
        raise TorchloomError(fault) from None
