"""Paths from users, and files that are written whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from planish.errors import PlanishError


def as_path(path: object, what: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise PlanishError(f"{what} must be a path, not {type(path).__name__}")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise PlanishError(f"{text!r} is not a valid path for {what}")
    return Path(text)


@contextmanager
def write_atomically(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once the block has finished without an error.

    `durable` also waits for the disk, so that a power cut cannot leave an empty file under the name.
    """
    try:
        if path.exists() and not path.is_file():  # A device or a pipe must be written to, not replaced.
            with path.open("wb") as file:
                yield file
            return
        final = Path(os.path.realpath(path))
        partial = final.with_name(f".planish-{os.urandom(8).hex()}.partial")
        try:
            with partial.open("xb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(final)
        finally:
            with suppress(OSError):
                partial.unlink()
    except OSError as error:
        hint = (
            f"create the folder {str(path.parent)!r} first" if isinstance(error, FileNotFoundError) else None
        )
        raise PlanishError(f"cannot write {str(path)!r}: {error.strerror or error}", hint) from None
