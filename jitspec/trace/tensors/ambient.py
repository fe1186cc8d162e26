"""Guards on torch's modes and settings. `host/torch_settings.py` lists them."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ...core import ops, paths, tensor_spec
from ...core.ir import Graph, Mode, Node, Value
from ...host import torch_func, torch_private, torch_settings
from ...host.torch_settings import Setting
from ..refusal import Refusal
from ..sites import CallFrom
from ..state import State
from .strides import guard_free_strides

aten = torch.ops.aten


def modes() -> list[Any]:
    return [
        Mode.current(),
        torch_private.function_modes(),
        torch_func.has_level(),
        torch_func.has_dual_level(),
    ]


def guard_modes(state: State) -> None:
    """The guards that every call needs."""
    for getter in (torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype):
        state.guard_answer(getter)
    for getter in (torch_private.any_autocast, torch_private.any_function_mode, torch_private.dispatch_depth):
        state.guard_answer(getter)
    if torch_private.any_function_mode():
        state.guard_answer(torch_private.defaults_to_cpu)
    namespace, key = torch_private.FORWARD_AD_LEVEL
    state.hold(namespace, "torch.autograd.forward_ad")
    state.read_key(state.known[id(namespace)], key)
    if torch_private.any_autocast():
        _guard(state, torch_settings.AUTOCAST)
    state.guard_answer(torch_settings.dispatch_keys)
    if (key_state := torch_settings.unusual_dispatch_key()) is not None:
        raise Refusal(f"it runs with the dispatch key {key_state}", "Call it outside that guard.")


def _guard(state: State, settings: Iterable[Setting]) -> None:
    for getter, args in settings:
        state.guard_answer(getter, *args)


class SettingsUse:
    """The settings that a call reads and changes.

    They are guarded at its end. By then it must have put them back, so they have their callers' values.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._read: dict[Setting, None] = {}
        self._before: dict[Setting, Any] = {}  # the caller's value of each that may have changed
        # Inference mode changes these with no setter.
        self._on_entry = {setting: setting.read() for setting in torch_settings.AUTOGRAD_MODES}
        self._checked = 0  # how many nodes ran before the last change
        self._autocast_cache = torch.is_autocast_cache_enabled()  # the caller's; a recording turns it off

    def read(self, getter: Any, args: tuple[Any, ...]) -> None:
        self._state.use(args)
        if getter is not torch.is_autocast_cache_enabled:
            setting = torch_settings.read_by(getter, args)
            self._read[setting] = None
            self._state.questions.note_setting(paths.result_of(setting.getter, *setting.args))
        elif self._state.frame().f_globals is not vars(torch.amp.autocast_mode):
            torch.set_autocast_cache_enabled(self._autocast_cache)
            raise Refusal("it asks whether autocast's cache is on, which a recording turns off")

    def change(self, setter: Any) -> None:
        self._check_nodes()
        for setting in torch_settings.SETTERS[setter]:
            if setting not in self._before:
                self._before[setting] = self._on_entry.get(setting, setting.read())

    def _changed(self) -> set[Setting]:
        return {setting for setting, before in self._before.items() if setting.read() != before}

    def _check_nodes(self) -> None:
        """A hit runs its operators under the caller's settings, except for the modes that nodes carry."""
        nodes = self._state.operators.nodes
        ran, self._checked = list(_with_bodies(nodes[self._checked :])), len(nodes)
        if not ran:
            return
        changed = self._changed() - {Setting(torch.is_grad_enabled), *torch_settings.AUTOCAST}
        for setting in changed:
            if setting in _kernel_settings(ran) or any(map(_is_opaque, ran)):
                raise Refusal(
                    f"it changes {paths.result_of(setting.getter, *setting.args)} for some of its operators",
                    "Change that setting outside the jitted function.",
                )

    def guard(self) -> None:
        """The guards that only some calls need."""
        state = self._state
        if self._changed():
            raise Refusal("it leaves a mode of torch changed", "Restore the mode before returning.")
        _guard(state, [*self._read, *self._before])
        if state.uses_transforms:  # a dual number reads forward mode's switch in C++
            _guard(state, torch_settings.AUTOGRAD_MODES)
        nodes = [*state.operators.nodes, *state.step_nodes]
        if any(node.tracked for node in nodes):
            _guard_autograd(state)
        if nodes:
            _guard_operators(state, nodes)
        guard_free_strides(state, nodes)
        _guard_warning_filters(state)


def shows_repeated_warnings() -> bool:
    """Whether a filter may show a warning from torch again, when its line has already issued it."""
    for action, _, category, _, _ in warnings.filters:
        if action in ("always", "all") and category.__module__.partition(".")[0] in ("builtins", "torch"):
            return True
    return vars(warnings)["defaultaction"] in ("always", "all")


def _guard_warning_filters(state: State) -> None:
    """A hit may be abandoned after a call that warns, provided that Python drops the second warning."""
    operators = state.operators
    if not operators.run_once:
        return
    last = max((i for i, node in enumerate(operators.nodes) if node.may_fail), default=0)
    early = [node for node in operators.nodes[:last] if type(node.op) is CallFrom]
    if early:
        state.guard_answer(shows_repeated_warnings)
        if not shows_repeated_warnings():
            for node in early:
                operators.run_once.pop(node, None)


def _with_bodies(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if (body := getattr(node.op, "body", None)) is not None:  # a scan
            yield from _with_bodies(body.nodes)


def _is_opaque(node: Node) -> bool:
    """Whether it is a custom operator, or a call that was recorded whole. Either may read anything."""
    return node.unsure and not torch_private.is_aten(node.op)


def _is_accelerated(nodes: list[Node]) -> bool:
    return any(value.spec and value.spec.device.type != "cpu" for node in nodes for value in node.outputs)


def _facts(nodes: list[Node]) -> list[ops.Op]:
    """The row of each distinct operator."""
    return [ops.of(op) for op in {id(node.op): node.op for node in nodes}.values()]


def _roundings(nodes: list[Node]) -> list[Setting]:
    settings = [setting for facts in _facts(nodes) for setting in facts.rounding_settings]
    return settings if settings and torch_settings.can_round_to_bfloat16() else []


def _kernel_settings(nodes: list[Node]) -> list[Setting]:
    settings = [setting for facts in _facts(nodes) for setting in facts.kernel_settings]
    accelerated = torch_settings.ACCELERATOR_KERNELS if _is_accelerated(nodes) else ()
    return [*settings, *_roundings(nodes), *accelerated]


def guard_debugging_modes(state: State) -> None:
    """Those that change what autograd does, at any level."""
    state.guard_answer(torch.is_anomaly_enabled)
    if torch.is_anomaly_enabled():
        raise Refusal("autograd records it under anomaly detection", "Nothing, while you debug.")
    if torch_private.saved_tensor_hooks_active():
        raise Refusal("it runs under saved-tensor hooks", "Call it outside them.", passing=True)
    state.guard_answer(torch_private.top_saved_tensor_hooks, True)


def _guard_autograd(state: State) -> None:
    guard_debugging_modes(state)
    if torch_settings.is_below_autograd():
        raise Refusal(
            "it runs under grad mode with autograd's keys excluded", "Call it under torch.no_grad()."
        )


def _guard_operators(state: State, nodes: list[Node]) -> None:
    state.guard_answer(torch_settings.flushes_denormals)
    decompositions = [setting for facts in _facts(nodes) for setting in facts.decomposition_settings]
    _guard(state, dict.fromkeys([torch_settings.WARN_ALWAYS, *decompositions, *_kernel_settings(nodes)]))
    if _is_accelerated(nodes):
        _guard(state, torch_settings.ACCELERATOR_DECOMPOSITIONS)
    if torch.backends.cuda.is_built() and not all(node.inputs for node in nodes):
        _guard(state, [torch_settings.DEFAULT_DEVICE])


def apply_settings(graph: Graph) -> None:
    """Write the settings' effects into the graph, since native kernels do not read them."""
    graph.verbatim |= any(setting.read() == "bf16" for setting in _roundings(graph.nodes))
    if torch_settings.DETERMINISTIC.read() and torch_settings.FILLS_EMPTY.read():
        graph.verbatim |= any(_has_gaps(node.results.tensor) for node in graph.nodes if _is_empty(node))
        graph.nodes = [part for node in graph.nodes for part in _filled(node)]


def _is_empty(node: Node) -> bool:
    is_operator = isinstance(node.op, torch_private.Operator) and type(node.results) is Value
    return is_operator and ops.of(node.op).uninitialised


def _has_gaps(tensor: tensor_spec.TensorSpec) -> bool:
    return tensor_spec.extent(tensor.shape, tensor.strides) * tensor.dtype.itemsize != tensor.nbytes


def _filled(node: Node) -> list[Node]:
    """Spell out what torch puts into a new tensor in deterministic mode, so that kernels do the same."""
    if not _is_empty(node) or node.results.tensor.trait or _has_gaps(node.results.tensor):
        return [node]
    blank, dtype = Value(node.results.tensor), node.results.tensor.dtype
    if dtype.is_floating_point or dtype.is_complex:
        content: Any = torch.nan
    else:
        content = True if dtype is torch.bool else torch.iinfo(dtype).max
    fill = Node(aten.full_like.default, (blank, content), {}, node.results, node.mode, node.place)
    return [dataclasses.replace(node, results=blank), fill]
