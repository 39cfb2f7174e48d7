"""Built libraries, kept on disk under a key. The cache only ever saves time: no fault in it is an error."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from planish.errors import PlanishError
from planish.files import write_atomically

_VERSION = 1
_MAGIC = b"planish cache %d\n" % _VERSION


def directory() -> Path:
    return Path(
        os.path.expanduser(os.environ.get("PLANISH_CACHE_DIR") or platformdirs.user_cache_dir("planish"))
    )


def key_of(*parts: object) -> str:
    """The key for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def read(key: str) -> bytes | None:
    """What was stored under the key, unless it is absent or damaged."""
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    content = stored[len(_header(key, b"")) :]
    return content if stored.startswith(_header(key, content)) else None


def write(key: str, content: bytes) -> None:
    with suppress(OSError, PlanishError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        _path(key).parent.mkdir(exist_ok=True)
        with write_atomically(_path(key), durable=False) as file:
            file.write(_header(key, content) + content)


def _path(key: str) -> Path:
    return directory() / f"libraries-{_VERSION}" / key


def _header(key: str, content: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(key.encode() + content).digest()
