"""Programs that run without their Python source. `docs/internals/format.md` describes the format.

save: target -> selection (with rehearsal) -> export (with epilogue and slots) -> reader -> folder
load: folder -> reader (with shapes and preconditions) -> program (with source)

Both ways use `access` for paths, `checks` for guards, `operands` for values, `weights` for tensors,
`allowed` for operators and `modes` for torch's modes.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..frontend.pickles import keep_names
from ..host import signals
from . import export, folder, reader
from .errors import ProgramError, at
from .program import Program

__all__ = ["Program", "ProgramError", "check", "load", "save"]

keep_names("jitspec.saved.errors", ProgramError=ProgramError)
keep_names("jitspec.saved.program", Program=Program)
keep_names("jitspec.saved.reader", read=reader.read)


def save(target: Callable[..., Any], path: str | os.PathLike[str]) -> None:
    """Write the recorded calls of a jitted module, function or bound method into the folder `path`.

    Only entries that fit the target as it is now are saved, with its current weights. Raises
    `ProgramError` if there is none, or if one does something that a saved program cannot.
    """
    document, blocks = export.export(target)
    with at(f"cannot save {document['name']}"):
        text = folder.to_text(document)
        reader.read(folder.from_text(text), blocks)  # never publish what `load` would turn down
    with at(f"cannot write {os.fspath(path)}"):
        # In the caller's thread, pathlib would take a handler's `TimeoutError` for a failure of the disk.
        signals.uninterrupted(lambda: folder.write(Path(path), document, blocks))


def check(path: str | os.PathLike[str]) -> reader.Contents:
    """Read and check the program in the folder `path`, and run none of it."""
    with at(f"cannot load {os.fspath(path)}"):
        return reader.read(*signals.uninterrupted(lambda: folder.read(Path(path))))


def load(path: str | os.PathLike[str]) -> Program:
    """Check the program in the folder `path`, and return it as a module. Raises `ProgramError`."""
    return Program(check(path))
