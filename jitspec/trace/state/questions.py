"""Where the user's code asks for a mode of torch, for `requires_grad` or for strides.

It may branch on the answer. A library that asks, as `no_grad` does to restore the mode, chooses no result.
`save` needs the difference, and `explain` points to the line that asked.
"""

from __future__ import annotations

import types
from collections.abc import Callable

import torch

from ...core import paths
from ...core.guards import Place
from ...core.ir import Value
from ...core.paths import Path
from ...host import torch_private
from ...host.frames import package_of

_LIBRARIES = ("torch", "jitspec", "contextlib")


class Questions:
    def __init__(self, frame: Callable[[], types.FrameType], place: Callable[[], Place | None]) -> None:
        self._frame, self._place = frame, place  # of the instruction that is running
        self.reads_requires_grad = False  # in any code, not only the user's
        self.strides_read_at: Place | None = None
        # The pairs of tensors for which `is` was false, in any code. `scan` gives its step new objects.
        self.told_apart: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.saved_tensors_of: set[object] = set()  # the custom functions' contexts that were asked for them
        self._settings: dict[Path, Place | None] = {}
        self._requires_grad: dict[Value, Place | None] = {}

    def note_setting(self, path: Path) -> None:
        frame = self._frame()
        # Most settings are read through a small function of torch's, but autograd's modes are builtins.
        is_builtin = path.getter in (torch.is_grad_enabled, torch.is_inference_mode_enabled)
        if not is_builtin and package_of(frame) == "torch" and frame.f_back:
            frame = frame.f_back
        if package_of(frame) not in _LIBRARIES:
            self._settings.setdefault(path, self._place())

    def note_requires_grad(self, value: Value | None) -> None:
        """The answer follows from the grad mode, and for an input or its view from that input's flag."""
        self.reads_requires_grad = True
        self.note_setting(paths.result_of(torch.is_grad_enabled))
        if value is not None and package_of(self._frame()) not in _LIBRARIES:
            self._requires_grad.setdefault(value.base, self._place())

    def was_asked_about(self, value: Value) -> bool:
        """Whether the user's code has read its `requires_grad`."""
        return value in self._requires_grad

    def note_strides(self) -> None:
        """`scan` and the precision policy read strides too, but never go by one of a dimension of size 1."""
        if package_of(self._frame()) != "jitspec":
            self.strides_read_at = self.strides_read_at or self._place()

    def places(self, sources: dict[Path, Value]) -> dict[Path, Place | None]:
        """The line that first asked for each path."""
        flags = {
            path.field(torch_private.TensorBase, "requires_grad"): self._requires_grad[value]
            for path, value in sources.items()
            if value in self._requires_grad
        }
        return self._settings | flags
