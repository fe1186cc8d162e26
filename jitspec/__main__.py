"""Tools for saved programs, the cache of machine code, and the installation."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import sys
import textwrap
import warnings
from pathlib import Path

import torch

import jitspec

from . import saved
from .backends.native.codegen import diskcache
from .frontend.wrappers import caches_of
from .host import signals
from .saved.program import signature, size_lines

_PACKAGES = ("torch", "llvmlite", "numpy", "safetensors")


def _size(count: int) -> str:
    return f"{count:,} bytes" if count < 1 << 20 else f"{count / (1 << 20):,.1f} MiB"


def inspect(options: argparse.Namespace) -> int:
    contents = saved.check(options.path)
    document, weights = contents.document, sum(block.nbytes for block in contents.blocks.values())
    print(f"{contents.name}: a valid program of format {document['format']}")
    print(f"saved with torch {document.get('torch')}")
    print(f"weights and state: {len(document['tensors'])} tensors, {_size(weights)}")
    if options.state:
        for slot in contents.slots:
            is_tensor = isinstance(slot.value, torch.Tensor)
            shown = jitspec.TensorSpec.of(slot.value) if is_tensor else type(slot.value).__name__
            print(f"  {slot.name}: {shown}")
    for index, entry in enumerate(contents.entries):
        print(f"entry {index}: ({signature(entry)}), {len(entry.graph.nodes)} operators")
        for line in size_lines(entry):
            print(f"  {line}")
        if changed := entry.changes():
            print(f"  changes {', '.join(changed)}")
        if options.graph:
            print(textwrap.indent(str(entry.graph), "  "))
    return 0


def _cache_status() -> str:
    place = diskcache.folder()
    if place is None:
        return "off, because JITSPEC_CACHE_DIR is empty"
    if place.exists() and not diskcache.is_private(place.stat()):
        return f"{place} is not used, because others may be able to write to it"
    sizes = [status.st_size for _, status in diskcache.entries(place)]
    return f"{place}: {len(sizes)} entries, {_size(sum(sizes))} of at most {_size(diskcache.MAX_BYTES)}"


def cache(options: argparse.Namespace) -> int:
    if options.action == "clear" and (place := diskcache.folder()):
        diskcache.trim(place, 0)
    print(_cache_status())
    return 0


def _backend_problem(backend: str) -> str | None:
    """Found by using the back end on a small model, whose odd sizes call for masked loads and stores."""
    first, second = torch.nn.Linear(11, 13, dtype=torch.float32), torch.nn.Linear(13, 7, dtype=torch.float32)
    x = torch.linspace(-1, 1, 3 * 11, dtype=torch.float32).reshape(3, 11)

    def model(x: torch.Tensor) -> torch.Tensor:
        return second(first(x).tanh()).softmax(-1) + x[:, :7].flip(-1)

    fast = jitspec.jit(model, backend=backend, warmup=0, strict=True)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # the report says the same
            fast(x)
            torch.testing.assert_close(fast(x), model(x))
    except Exception as error:
        signals.pass_on(error)
        return str(error)
    entry = next(iter(caches_of(fast)[0].entries), None)
    if entry is None:
        return "jitspec is turned off by JITSPEC_DISABLE"
    if backend == "replay" or entry.native is None:
        return entry.not_native
    if entry.native.left_to_torch:
        node, why = entry.native.left_to_torch[0]
        return f"{node.op} was left to torch: {why}"
    return "its machine code did not run" if entry.replays else None


def _processor() -> str:
    try:
        from .backends.native.codegen.target import host

        target = host()
    except Exception as error:
        signals.pass_on(error)
        return f"{platform.machine()} ({error})"
    features = " ".join(feature[1:] for feature in target.features.split(",") if feature.startswith("+"))
    return f"{target.cpu} ({target.triple}), {8 * target.vector_bytes}-bit vectors\nfeatures: {features}"


def doctor(options: argparse.Namespace) -> int:
    print(f"jitspec {jitspec.__version__}")
    print(f"{platform.python_implementation()} {platform.python_version()} on {platform.platform()}")
    for package in _PACKAGES:
        versions = (found.version for found in importlib.metadata.distributions(name=package))
        print(package, next(versions, "is missing"))
    print(f"processor: {_processor()}")
    problems = {backend: _backend_problem(backend) for backend in ("replay", "native")}
    for backend, problem in problems.items():
        print(f"{backend} back end:", f"not usable: {problem}" if problem else "works")
    print(f"disk cache: {_cache_status()}")
    return 1 if any(problems.values()) else 0


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jitspec", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser("inspect", help="check and describe a saved program")
    command.add_argument("path", type=Path, metavar="PATH", help="the folder that jitspec.save wrote")
    command.add_argument("--state", action="store_true", help="list its weights and state")
    command.add_argument("--graph", action="store_true", help="print each entry's graph")
    command.set_defaults(run=inspect)
    command = commands.add_parser("cache", help="show or clear the disk cache of machine code")
    command.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    command.set_defaults(run=cache)
    command = commands.add_parser("doctor", help="show versions, CPU features and usable back ends")
    command.set_defaults(run=doctor)
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except (saved.ProgramError, OSError) as error:
        signals.pass_on(error)
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
