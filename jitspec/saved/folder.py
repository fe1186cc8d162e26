"""A program's two files. Renaming the description into place publishes both at once."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from .errors import ProgramError, at, need, typed
from .weights import ALIGNMENT, Blocks

FORMAT = 1
PRODUCER = "jitspec"
DESCRIPTION = "program.json"
MAX_DESCRIPTION_BYTES = 256 << 20
_OWN = re.compile(r"jitspec-[0-9a-f]{32}\.(safetensors|part)")


def to_text(document: dict[str, Any]) -> bytes:
    """JSON with one line for each tensor, check and node."""

    def lay_out(data: Any, depth: int) -> str:
        is_row = type(data) is dict and not data.keys().isdisjoint(("op", "path", "block", "kind", "tuple"))
        if is_row or type(data) not in (dict, list) or not data:
            return json.dumps(data, ensure_ascii=False, allow_nan=False)
        if type(data) is list:
            rows, ends = [lay_out(item, depth + 1) for item in data], "[]"
        else:
            rows, ends = [f"{lay_out(k, 0)}: {lay_out(v, depth + 1)}" for k, v in data.items()], "{}"
        margin = "\n" + " " * depth
        return ends[0] + ",".join(f"{margin} {row}" for row in rows) + margin + ends[1]

    return (lay_out(document, 0) + "\n").encode(errors="backslashreplace")  # escapes a lone surrogate


def from_text(text: bytes) -> dict[str, Any]:
    need(len(text) <= MAX_DESCRIPTION_BYTES, f"it has more than {MAX_DESCRIPTION_BYTES:,} bytes")
    document = typed(json.loads(text), dict)
    need(document.get("producer") == PRODUCER, "it does not describe a jitspec program")
    return document


def _member(folder: Path, name: str) -> Path:
    """A regular file in the folder. A link may not lead out of it."""
    need(Path(name).name == name and name != "..", "it is not a plain file name")
    path = (folder / name).resolve(strict=True)
    need(path.is_relative_to(folder.resolve()), "it is a link that leads out of the folder")
    need(path.is_file(), "it is not a regular file")
    return path


def _description(folder: Path) -> dict[str, Any]:
    with at(DESCRIPTION), _member(folder, DESCRIPTION).open("rb") as file:
        return from_text(file.read(min(os.fstat(file.fileno()).st_size, MAX_DESCRIPTION_BYTES + 1)))


@contextlib.contextmanager
def _locked(folder: Path, kind: int) -> Iterator[int]:
    """Keeps one save from removing the weights that another save, or a load, is about to use."""
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(handle, kind)
        yield handle
    finally:
        os.close(handle)


def read(folder: Path) -> tuple[dict[str, Any], Blocks]:
    """The description, and the blocks mapped copy-on-write, so that no write reaches the file."""
    need(folder.is_dir(), "it is not a folder. Pass the path that jitspec.save was given")
    with _locked(folder, fcntl.LOCK_SH):
        document = _description(folder)
        with at("format"):
            version = typed(document["format"], int)
        need(
            version <= FORMAT, f"it has format {version}, newer than this release's {FORMAT}. Upgrade jitspec"
        )
        need(version >= 1, f"there is no format {version}")
        name = typed(document["weights"], str)
        with (
            at(name),
            torch.inference_mode(False),
            safetensors.safe_open(_member(folder, name), "pt") as file,
        ):
            return document, {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def write(folder: Path, document: dict[str, Any], blocks: Blocks) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder, fcntl.LOCK_EX) as handle:
        if os.path.lexists(folder / DESCRIPTION):
            try:
                _description(folder)
            except ProgramError as error:
                raise ProgramError(f"{error}. Move that file away, or save elsewhere") from None
        stem = f"jitspec-{secrets.token_hex(16)}"
        staging, weights = folder / f"{stem}.part", f"{stem}.safetensors"
        staging.mkdir()
        try:
            (staging / DESCRIPTION).write_bytes(to_text({**document, "weights": weights}))
            _write_blocks(blocks, staging / weights)
            shutil.copymode(staging / DESCRIPTION, staging / weights)  # safetensors ignores the umask
            for name in (weights, DESCRIPTION):
                with (staging / name).open("rb") as file:
                    os.fsync(file.fileno())
                os.replace(staging / name, folder / name)
                os.fsync(handle)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        _remove_leftovers(folder, weights)


def _write_blocks(blocks: Blocks, path: Path) -> None:
    """The library cannot align the data. So write again, with the padding that the header lacked."""
    safetensors.torch.save_file(blocks, path, {"padding": ""})
    with path.open("rb") as file:
        lacking = -(8 + int.from_bytes(file.read(8), "little")) % ALIGNMENT
    if lacking:
        path.unlink()
        safetensors.torch.save_file(blocks, path, {"padding": " " * lacking})


def _remove_leftovers(folder: Path, weights: str) -> None:
    """Earlier weights, and what killed saves left. Processes that have them mapped keep their data."""
    for path in folder.iterdir():
        if _OWN.fullmatch(path.name) and path.name != weights:
            with contextlib.suppress(OSError):
                shutil.rmtree(path) if path.suffix == ".part" else path.unlink()
