"""Machine code kept between processes. Whatever goes wrong here costs a compile and nothing else."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

from ....host import signals

MAX_BYTES = 256 << 20
_KEPT = 0.9  # the share of `MAX_BYTES` that a trim leaves
_TRIMS = 64  # on average while `MAX_BYTES` are written, so the cache rarely outgrows what a trim freed
_FINISHED, _UNFINISHED = ".jitspec-code", ".jitspec-part"  # suffixes
_DIGEST_SIZE = hashlib.sha256().digest_size
_logger = logging.getLogger("jitspec")


def folder() -> Path | None:
    """Where the cache lives, or None if it is turned off."""
    setting = os.environ.get("JITSPEC_CACHE_DIR")
    if setting is None:
        import platformdirs

        return platformdirs.user_cache_path("jitspec")
    return Path(setting).expanduser() if setting else None


def is_private(status: os.stat_result) -> bool:
    """Entries are executed, so nobody else may be able to write them."""
    if not hasattr(os, "geteuid"):  # on Windows, a file's status does not tell
        return False
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def entries(place: Path) -> list[tuple[Path, os.stat_result]]:
    """The cache's own files, least recently used first."""
    found = []
    for path in place.iterdir() if place.is_dir() else ():
        if path.suffix in (_FINISHED, _UNFINISHED):
            with signals.suppress(FileNotFoundError):  # another process has just removed it
                found.append((path, path.lstat()))
    return sorted(found, key=lambda entry: entry[1].st_mtime)


def trim(place: Path, limit: int) -> None:
    found = entries(place)
    total = sum(status.st_size for _, status in found)
    for path, status in found:
        if total > limit or not limit:
            path.unlink(missing_ok=True)
            total -= status.st_size


def _usable_folder() -> Path | None:
    place = folder()
    if place is not None:
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not is_private(place.stat()):
            _logger.warning(
                "the cache folder %s is not used, because others may be able to write to it", place
            )
            return None
    return place


def _read(path: Path, key: bytes) -> bytes | None:
    status = path.lstat()
    if not (stat.S_ISREG(status.st_mode) and is_private(status) and status.st_size <= MAX_BYTES):
        return None
    data = path.read_bytes()
    content = data[_DIGEST_SIZE:]
    if data[:_DIGEST_SIZE] != hashlib.sha256(key + content).digest():
        return None
    with signals.suppress(OSError):  # a read-only cache still serves
        path.touch()
    return content


def _write(path: Path, key: bytes, content: bytes) -> None:
    handle, name = tempfile.mkstemp(_UNFINISHED, dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(hashlib.sha256(key + content).digest() + content)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)
    if _is_due_a_trim(key, len(content)):
        trim(path.parent, int(_KEPT * MAX_BYTES))


def _is_due_a_trim(key: bytes, size: int) -> bool:
    """A trim lists the whole folder, so few writes do it. The key is a hash, and picks them at random.

    That takes no counter, which processes would have to share.
    """
    return int.from_bytes(key, "big") % MAX_BYTES < _TRIMS * size


def fetch(parts: dict[str, str], make: Callable[[], bytes]) -> bytes:
    """What `make` returns, from the cache if it holds an entry for these named parts."""
    key = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()
    path = None
    with signals.suppress(OSError, RuntimeError):  # the second is for a user with no home folder
        if place := _usable_folder():
            path = place / (key.hex() + _FINISHED)
            if (content := _read(path, key)) is not None:
                return content
    content = make()
    if path is not None:
        try:
            _write(path, key, content)
        except OSError as error:
            signals.pass_on(error)
            _logger.info("machine code was not cached: %s", error)
    return content
