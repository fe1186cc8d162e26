"""A program's two files. Renaming the description into place publishes both at once.

There is no lock, which not every system has and a killed process could leave behind. A save prepares its
files in a staging folder. Once it has published them, it cancels the saves that began before it by removing
their staging folders, and then removes their weights. A load that finds its weights gone starts again.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import shutil
import stat
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from .errors import ProgramError, at, require, typed
from .weights import ALIGNMENT, Blocks

FORMAT = 2  # the newest
PRODUCER = "jitspec"
DESCRIPTION = "program.json"
MAX_DESCRIPTION_BYTES = 256 << 20  # bounds the memory that parsing a damaged file can take
_ROW_KEYS = (
    "op",
    "path",
    "block",
    "kind",
    "tuple",
    "example",
    "relation",
)  # an object with one of these is written on one line
_OWN = re.compile(r"jitspec-[0-9a-f]{32}\.(safetensors|part)")


def to_text(document: dict[str, Any]) -> bytes:
    """JSON with one line for each tensor, check and node."""

    def lay_out(data: Any, depth: int) -> str:
        is_row = type(data) is dict and not data.keys().isdisjoint(_ROW_KEYS)
        if is_row or type(data) not in (dict, list) or not data:
            return json.dumps(data, ensure_ascii=False, allow_nan=False)
        if type(data) is list:
            opening, closing = "[", "]"
            rows = [lay_out(item, depth + 1) for item in data]
        else:
            opening, closing = "{", "}"
            rows = [f"{lay_out(key, 0)}: {lay_out(item, depth + 1)}" for key, item in data.items()]
        margin = "\n" + " " * depth
        return opening + ",".join(f"{margin} {row}" for row in rows) + margin + closing

    return (lay_out(document, 0) + "\n").encode(errors="backslashreplace")  # escapes a lone surrogate


def from_text(text: bytes) -> dict[str, Any]:
    require(len(text) <= MAX_DESCRIPTION_BYTES, f"it has more than {MAX_DESCRIPTION_BYTES:,} bytes")
    document = typed(json.loads(text), dict)
    require(document.get("producer") == PRODUCER, "it does not describe a jitspec program")
    return document


def _member(folder: Path, name: str) -> Path:
    """A regular file in the folder. A link may not lead out of it."""
    require(Path(name).name == name and name != "..", "it is not a plain file name")
    path = (folder / name).resolve(strict=True)
    require(path.is_relative_to(folder.resolve()), "it is a link that leads out of the folder")
    require(path.is_file(), "it is not a regular file")
    return path


def _description(folder: Path) -> dict[str, Any]:
    with at(DESCRIPTION), _member(folder, DESCRIPTION).open("rb") as file:
        return from_text(file.read(min(os.fstat(file.fileno()).st_size, MAX_DESCRIPTION_BYTES + 1)))


def read(folder: Path) -> tuple[dict[str, Any], Blocks]:
    """The description, and the blocks mapped copy-on-write, so that no write reaches the file."""
    require(folder.is_dir(), "it is not a folder. Pass the path that jitspec.save was given")
    while True:
        document = _description(folder)
        with at("format"):
            version = typed(document["format"], int)
        require(
            version <= FORMAT, f"it has format {version}, newer than this release's {FORMAT}. Upgrade jitspec"
        )
        require(version >= 1, f"there is no format {version}")
        name = typed(document["weights"], str)
        try:
            return document, _read_blocks(folder, name)
        except ProgramError:
            if _description(folder).get("weights") == name:  # or else a save has just replaced them
                raise


def _read_blocks(folder: Path, name: str) -> Blocks:
    with at(name), torch.inference_mode(False), safetensors.safe_open(_member(folder, name), "pt") as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def write(folder: Path, document: dict[str, Any], blocks: Blocks) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"jitspec-{secrets.token_hex(16)}"
    staging, weights = folder / f"{stem}.part", f"{stem}.safetensors"
    try:
        previous = _published(folder)
    except ProgramError as error:
        raise ProgramError(f"{error}. Move that file away, or save elsewhere") from None
    old_description = _status(folder, DESCRIPTION)
    old_weights = _status(folder, previous) or old_description
    staging.mkdir(mode=0o700)
    try:
        (staging / DESCRIPTION).write_bytes(to_text({**document, "weights": weights}))
        _write_blocks(blocks, staging / weights)
        shutil.copymode(staging / DESCRIPTION, staging / weights)  # safetensors ignores the umask
        _move(staging / weights, folder, old_weights)
        earlier = {path.stem for path in folder.iterdir() if _OWN.fullmatch(path.name)}
        _move(staging / DESCRIPTION, folder, old_description)
    except (OSError, safetensors.SafetensorError):
        if staging.exists() or _published(folder) in (previous, None):
            raise
        return  # it was cancelled, which is as if the other save had replaced it
    finally:
        _remove(folder, stem)
    for other in earlier:
        _remove(folder, other)


def _status(folder: Path, name: object) -> os.stat_result | None:
    with contextlib.suppress(OSError, ProgramError, ValueError):
        return _member(folder, typed(name, str)).stat()
    return None


def _move(path: Path, folder: Path, replaced: os.stat_result | None) -> None:
    """Move a file into the folder for good, with the permissions of the file that it replaces."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    if replaced is not None:
        mode = stat.S_IMODE(replaced.st_mode)
        if path.stat().st_gid != replaced.st_gid:
            with contextlib.suppress(PermissionError):
                os.chown(path, -1, replaced.st_gid)
        path.chmod(mode if path.stat().st_gid == replaced.st_gid else mode & ~stat.S_IRWXG)
    os.replace(path, folder / path.name)
    with contextlib.suppress(PermissionError):  # Windows cannot open a folder
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _write_blocks(blocks: Blocks, path: Path) -> None:
    """The library cannot align the data. So write again, with the padding that the header lacked."""
    safetensors.torch.save_file(blocks, path, {"padding": ""})
    with path.open("rb") as file:
        header_end = 8 + int.from_bytes(file.read(8), "little")  # the file starts with its header's length
    if lacking := -header_end % ALIGNMENT:
        path.unlink()
        safetensors.torch.save_file(blocks, path, {"padding": " " * lacking})


def _published(folder: Path) -> object:
    """The name of the weights that are in use, if any."""
    return _description(folder).get("weights") if os.path.lexists(folder / DESCRIPTION) else None


def _remove(folder: Path, stem: str) -> None:
    """Cancel a save, and remove its weights unless they are in use. Mappings of them stay valid."""
    cancelled = folder / f"jitspec-{secrets.token_hex(16)}.part"
    with contextlib.suppress(OSError, ProgramError):
        with contextlib.suppress(FileNotFoundError):
            (folder / f"{stem}.part").rename(cancelled)  # in one step, after which it cannot publish
            shutil.rmtree(cancelled)
        if _published(folder) != f"{stem}.safetensors":
            (folder / f"{stem}.safetensors").unlink(missing_ok=True)
