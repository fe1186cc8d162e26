"""The private parts of torch's autograd that compiled backward passes rely on."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from . import cpython, signals, torch_layout, torch_private

Node = Any  # a `grad_fn`

# Whether the running pass retains its graph.
keeps_graph = torch_private._private("_C._autograd._get_current_graph_task_keep_graph")
# Whether the running pass visits every node that it can reach, as one without `inputs=` does.
visits_everything = torch_private._private("autograd.Variable._execution_engine.is_checkpoint_valid")
after_this_pass = torch_private._private("autograd.Variable._execution_engine.queue_callback")
current_pass = torch_private._private("_C._current_graph_task_id")
# The `creation_order` of the next node that this thread makes.
next_creation_order = torch_private._private("_C._autograd._get_sequence_nr")
_AccumulateGrad = torch_private._private("_C._functions.AccumulateGrad")
_WANTED_IN = "jitspec: wanted in pass"
_run_backward = torch_private._private("autograd.Variable._execution_engine.run_backward")
_will_execute = torch_private._private("_C._will_engine_execute_node")
_unsafe_view = torch_private.direct(torch.ops.aten._unsafe_view.default)
_clear_func_transforms = torch_private._private("_functorch.pyfunctorch.temporarily_clear_interpreter_stack")
_push_hooks = torch_private._private("_C._autograd._push_saved_tensors_default_hooks")
_pop_hooks = torch_private._private("_C._autograd._pop_saved_tensors_default_hooks")
_why_no_hooks = torch_private._private("_C._autograd._saved_tensors_hooks_get_disabled_error_message")
_enable_hooks = torch_private._private("_C._autograd._saved_tensors_hooks_enable")
_disable_hooks = torch_private._private("_C._autograd._saved_tensors_hooks_disable")
_set_excluded = torch_private._private("_C._SetExcludeDispatchKeyGuard")
_key_by_name = torch_private._private("_C._parse_dispatch_key")
_FORWARD_AD, _LEVEL = torch_private.FORWARD_AD_LEVEL
below_autograd = torch_private._private("_C._AutoDispatchBelowAutograd")
running_node = torch_private._private("_C._current_autograd_node")
run_engine = torch_private._private("autograd.graph._engine_run_backward")
make_grads = torch_private._private("autograd._make_grads")
ENGINE_GLOBALS = vars(torch.autograd.graph)  # the engine's warnings are attributed to this module
ENGINE_PARAMETERS = "grad_tensors keep_graph create_graph inputs allow_unreachable accumulate_grad".split()
# Only newer versions of torch have the setting, and the second way into a custom function's `backward`.
ACCUMULATION_SETTINGS = [*filter(None, [getattr(torch._C, "_is_grad_layout_enforcement_enabled", None)])]
CUSTOM_BACKWARD_CODES = [
    method.__code__
    for name, method in vars(torch.autograd.function.BackwardCFunction).items()
    if name in ("apply", "apply_boxed")
]
_NO_DATA = torch.empty(0, device="cpu")


def is_wanted(node: Node) -> bool:
    """Whether the running pass needs a gradient to reach this node."""
    if type(node) is not _AccumulateGrad:
        return _will_execute(node)
    # For a leaf that `autograd.grad` asks for, the engine answers by raising, which is slow. So remember it.
    if node.metadata.get(_WANTED_IN) != current_pass():
        try:
            return _will_execute(node)
        except RuntimeError as error:
            signals.pass_on(error)
            node.metadata[_WANTED_IN] = current_pass()
    return True


def gradients(
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor | GradientEdge],
    tangents: Sequence[torch.Tensor],
    keep: bool,
    create: bool,
) -> tuple[Any, ...]:
    """`torch.autograd.grad` with unused inputs allowed, without its argument checks, which import sympy."""
    return _run_backward(tuple(outputs), tuple(tangents), keep, create, tuple(inputs), True, False)


def in_a_pass_of_its_own(function: Callable[[], None], wanted: Sequence[Node]) -> None:
    """Call `function`, with grad mode off, where it can call nodes by hand.

    A node computes only the gradients that the running pass wants, which here are those that go to `wanted`.
    """
    with torch.inference_mode(False):
        leaf = torch.empty((), device="cpu", requires_grad=True)
    leaf.register_hook(lambda _: function())
    edges = [GradientEdge(node, 0) for node in wanted]
    gradients([leaf], [leaf, *edges], [leaf.detach()], keep=False, create=False)


@contextlib.contextmanager
def outside_func_transforms() -> Iterator[None]:
    """For building nodes on plain tensors in a pass that runs under `torch.func`, or in inference mode."""
    with _clear_func_transforms(), torch.inference_mode(False):
        yield


def allowing_random_operators() -> contextlib.AbstractContextManager[Any]:
    """A pass with `is_grads_batched` forbids them, even on tensors without data."""
    return _set_excluded(_key_by_name("VmapMode"), True)


@contextlib.contextmanager
def building_nodes(histories: Iterable[torch.Tensor]) -> Iterator[None]:
    """For making, during a backward pass, the nodes that eager made in the forward pass.

    They get edges to the leaves among `histories` even if those have been frozen since.
    """
    frozen = [tensor for tensor in histories if not tensor.requires_grad]
    with outside_func_transforms(), torch.enable_grad():
        try:
            for tensor in frozen:
                tensor.requires_grad_(True)
            yield
        finally:
            for tensor in frozen:
                tensor.requires_grad_(False)


@contextlib.contextmanager
def allowing_saved_tensor_hooks() -> Iterator[None]:
    """`torch.func.grad` forbids them."""
    reason = _why_no_hooks()
    try:
        _enable_hooks()
        yield
    finally:
        if reason is not None:
            _disable_hooks(reason)


def push_saved_tensor_hook(hook: Callable[[Any], Any]) -> None:
    """Have `hook` both pack and unpack the tensors that are saved from now on."""
    _push_hooks(hook, hook)


def pop_saved_tensor_hook(hook: Callable[[Any], Any]) -> None:
    """Does nothing unless `hook` is on top."""
    if hook in (torch_private.top_saved_tensor_hooks(True) or ()):
        _pop_hooks()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python wrapper that looks for `torch.func` transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def node_class(function: type[torch.autograd.Function]) -> Any:
    """The class of the function's `grad_fn`s, which are also its `ctx` objects."""
    return function._backward_cls


def with_own_node(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory behind a node that passes its gradient on. Autograd does not take it for a view."""
    return _unsafe_view(tensor, tensor.shape)


def history_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor whose gradient goes where this one's goes now. It keeps no data of a non-leaf alive."""
    if tensor.is_leaf:
        return tensor
    history = with_own_node(tensor)
    history.data = _NO_DATA
    return history


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def versions(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """What changes when a saved tensor is written, or loses its history to `detach_`."""
    return [(tensor._version, tensor.is_leaf) for tensor in tensors]


def version_counter(tensor: torch.Tensor) -> int:
    """Equal for living tensors that count their writes together."""
    return cpython.word_at(tensor._cdata + torch_layout.layout().version)


def creation_order(node: Node) -> int:
    return node._sequence_nr()


def expected_gradients(node: Node) -> Sequence[Any]:
    """The `shape` and `dtype` of each gradient that a node takes."""
    return node._input_metadata


def runs_only_once(node: Node) -> bool:
    """Whether a second pass through the node raises, unless the first retained the graph."""
    saved = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    holds_tensor = any(type(item) is tuple or item.data is not None for item in saved)
    return holds_tensor or is_copy_slices(node)


def is_copy_slices(node: Node) -> bool:
    """Whether it is the node of a write into a view, which hides the write's own node."""
    return type(node).__name__ == "CopySlices"


def is_determinant(node: Node) -> bool:
    return type(node).__name__ == "LinalgDetBackward0"


def matrix_of_determinant(node: Node) -> torch.Tensor:
    return node._saved_A


def is_product_of_one(node: Node) -> bool:
    """Whether it is the node of a `prod` that reduces only dimensions of a fixed size 1."""
    if type(node).__name__ not in ("ProdBackward0", "ProdBackward1"):
        return False
    ((source, number),) = node.next_functions
    shape = expected_gradients(source)[number].shape
    if not shape:
        return False
    # The dimension comes as an unsigned number.
    reduced = [shape[ctypes.c_int64(node._saved_dim).value]] if hasattr(node, "_saved_dim") else shape
    return all(type(size) is int and size == 1 for size in reduced)


def factors_of_product(node: Node) -> torch.Tensor:
    return node._saved_self


def factors_of_sum(node: Node) -> tuple[float, ...]:
    """What each operand is multiplied by, if it is the node of `+` or `-`. Otherwise nothing."""
    name = type(node).__name__
    if name == "NegBackward0":
        return (-1,)
    sign = {"AddBackward0": 1, "SubBackward0": -1}.get(name)
    return () if sign is None else (1, sign * node._saved_alpha)


@functools.cache
def _saved_tensor_names(cls: type) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(cls) if name.startswith("_raw_saved_")]


def unpacking_error(node: Node) -> str | None:
    """Why one of torch's own nodes cannot run again: what it saved has been freed, or changed in place."""
    cls: type = type(node)
    try:
        for name in () if issubclass(cls, torch_private.FunctionBase) else _saved_tensor_names(cls):
            getattr(node, name)
    except RuntimeError as error:
        signals.pass_on(error)
        return str(error)
    return None


def leaves_among(nodes: Iterable[Node]) -> list[torch.Tensor]:
    return [node.variable for node in nodes if type(node) is _AccumulateGrad]


def import_what_make_grads_does(with_gradients: bool) -> None:
    """It imports inside its body, and these take far longer under a trace hook."""
    importlib.import_module("torch.nested._internal.nested_tensor")
    if with_gradients:
        importlib.import_module("torch.fx.experimental.symbolic_shapes")


def autocast_dtype() -> torch.dtype | None:
    """A pass that is started under `torch.autocast` runs the derivatives' operators under it too."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def is_observed() -> bool:
    """Whether something watches the operators of this pass: a dispatch mode, anomaly or forward mode."""
    return torch_private.dispatch_depth() or torch.is_anomaly_enabled() or _FORWARD_AD[_LEVEL] >= 0
