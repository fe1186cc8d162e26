"""Every private torch name that jitspec relies on, and the layout of torch's C++ objects."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import _C
from torch.utils import _python_dispatch

__unwatched__ = True  # the precision policy and the dispatch mode use it during a recorded call

VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
ABSENT: list[str] = []  # the names that this torch lacks. If there are any, every call runs eagerly.


def _private(path: str) -> Any:
    """What torch holds at a dotted path, or else a stand-in that keeps jitspec importable."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        ABSENT.append(f"torch.{path}")
        return type("Absent", (), {})


if TYPE_CHECKING:
    Operator = torch._ops.OpOverload
    TorchDispatchMode = _python_dispatch.TorchDispatchMode
else:
    Operator = _private("_ops.OpOverload")
    TorchDispatchMode = _private("utils._python_dispatch.TorchDispatchMode")
TensorBase = _private("_C.TensorBase")
FunctionBase = _private("_C._FunctionBase")
empty_strided = _private("_C._dynamo.guards._empty_strided_cpu")
reinterpret = _private("_C._dynamo.guards._reinterpret_tensor")
set_conj_bit, set_neg_bit = _private("_C._set_conj"), _private("_C._set_neg")
without_autocast = _private("_C._DisableAutocast")
without_subclass_hooks = _private("_C.DisableTorchFunctionSubclass")
without_python_dispatch = _private("_C._DisableTorchDispatch")
without_function_modes = _private("_C.DisableTorchFunction")
any_autocast = _private("_C._is_any_autocast_enabled")
no_torch_function = _private("_C._disabled_torch_function_impl")
make_wrapper = _private("Tensor._make_wrapper_subclass")
group_tensors = _private("_C._group_tensors_by_device_and_dtype")
PYTREE_NODES = _private("utils._pytree.SUPPORTED_NODES")

# Ambient modes

dispatch_depth = _private("_C._len_torch_dispatch_stack")
any_function_mode = _private("_C._is_torch_function_mode_enabled")
is_jit_tracing = _private("_C._is_tracing")
function_depth = _private("_C._len_torch_function_stack")
function_mode_at = _private("_C._get_function_stack_at")
push_function_mode = _private("_C._push_on_torch_function_stack")
pop_function_mode = _private("_C._pop_torch_function_stack")
top_saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks")
_dispatch_mode_at = _private("_C._get_dispatch_stack_at")
_push_dispatch_mode = _private("_C._push_on_torch_dispatch_stack")
_pop_dispatch_mode = _private("_C._pop_torch_dispatch_stack")
_DEVICE_MODULE = "torch.utils._device"


def _global(module: str, name: str, default: Any) -> tuple[dict[str, Any], str]:
    """A module's namespace and a key in it, for a flag that is read on every call."""
    namespace = vars(_private(module))
    if name in namespace:
        return namespace, name
    ABSENT.append(f"torch.{module}.{name}")
    return {name: default}, name


# (getter, its value when the mode is off, what the mode is). No call is traced under these.
FOREIGN_MODES: list[tuple[Callable[[], Any], Any, str]] = [
    (dispatch_depth, 0, "a TorchDispatchMode"),
    (_private("_C._are_functorch_transforms_active"), False, "a torch.func transform"),
    (is_jit_tracing, False, "torch.jit.trace"),
]
FORWARD_AD_LEVEL = _global("autograd.forward_ad", "_current_level", -1)
PRINT_OPTIONS = _private("_tensor_str.PRINT_OPTS")
PROFILER_FLAG = _global("autograd.profiler", "_is_profiler_enabled", False)


def defaults_to_cpu() -> bool:
    """Whether each function mode is that of `torch.set_default_device("cpu")` or its `with` block."""
    return all(map(is_cpu_default, function_modes()))


def function_modes() -> list[Any]:
    return [function_mode_at(index) for index in range(function_depth())]


def is_cpu_default(mode: Any) -> bool:
    return type(mode).__module__ == _DEVICE_MODULE and mode.device.type == "cpu"


def is_device_hook(frame: types.FrameType) -> bool:
    """Whether a frame only passes a call on, with the default device filled in."""
    name = frame.f_code.co_name
    return name in ("__torch_function__", "_device_constructors") and (
        frame.f_globals.get("__name__") == _DEVICE_MODULE
    )


def foreign_mode() -> str | None:
    """The name of an active mode that jitspec cannot trace under."""
    for getter, off, name in FOREIGN_MODES:
        if getter() != off:
            return name
    if any_function_mode() and not defaults_to_cpu():
        return "a TorchFunctionMode, or a default device other than the CPU"
    if torch.is_grad_enabled() and saved_tensor_hooks_active():
        return "saved-tensor hooks, as in checkpoint or save_on_cpu"
    namespace, key = FORWARD_AD_LEVEL
    return "forward-mode autograd" if namespace[key] >= 0 else None


def saved_tensor_hooks_active() -> bool:
    return top_saved_tensor_hooks(True) is not None


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that imports no `torch._dynamo` and touches only this thread's state."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def install(self) -> None:
        _push_dispatch_mode(self)

    def uninstall(self) -> None:
        """Leave the stack, unless another mode lies on top."""
        depth = dispatch_depth()
        if depth and _dispatch_mode_at(depth - 1) is self:
            _pop_dispatch_mode(None)


def run_parts(mode: DispatchMode, op: Operator, args: Any, kwargs: Any) -> Any:
    """Run a composite operator's parts under `mode`. Only inference mode delivers it whole."""
    mode.install()
    try:
        return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    finally:
        mode.uninstall()


def run_elements(mode: DispatchMode, op: Operator, args: Any, kwargs: Any) -> Any:
    """Run the loop of a `_foreach_` operator under `mode`, which sees one operator for each element."""
    mode.install()
    try:
        with _counting_versions():
            return run_kernel(op, args, kwargs)
    finally:
        mode.uninstall()


def _counting_versions() -> Any:
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False)


def run_kernel(op: Operator, args: Any, kwargs: Any) -> Any:
    """Run an operator's kernel directly, so that a dispatch mode sees only the operators that it calls."""
    device = next((arg.device.type for arg in args if isinstance(arg, torch.Tensor)), "cpu")
    backend = getattr(_C.DispatchKey, _C._dispatch_key_for_device(device))
    return op.redispatch(_C.DispatchKeySet(backend), *args, **kwargs)


# Operators

OWN_NAMESPACE = "jitspec"  # its few operators have rows in the table, and count as ATen's
KNOWN_NAMESPACES = "aten", OWN_NAMESPACE


class Signature(NamedTuple):
    """What an operator's schema and tags say."""

    name: str  # "add_" for aten.add_.Tensor
    is_aten: bool
    parameters: tuple[str, ...]
    defaults: tuple[Any, ...]
    written: tuple[int, ...]
    numbers: tuple[int, ...]  # the parameters that take a Python number as a value: Scalars and Tensors
    tags: frozenset[str]
    is_composite: bool
    is_view: bool


_NUMBER_TYPES = ("number", "Optional[number]", "Tensor", "Optional[Tensor]")


def is_dispatched(op: Operator) -> bool:
    """Some operators exist only in TorchScript's interpreter."""
    return _C._dispatch_has_kernel(op.name())


# Torch 2.13 has these tags, and 2.11 does not.
_LATER_TAGS = {
    f"aten::{name}": frozenset({"pointwise"})
    for name in "_conj_physical selu_ celu_ elu_ hardsigmoid_ hardtanh_ leaky_relu leaky_relu_".split()
}


@functools.cache
def signature(op: Operator) -> Signature:
    schema = op._schema
    has_kernel = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    known = is_dispatched(op)
    return Signature(
        name=schema.name.partition("::")[2],
        is_aten=op.namespace in KNOWN_NAMESPACES,
        parameters=tuple(a.name for a in schema.arguments),
        defaults=tuple(a.default_value for a in schema.arguments),
        written=tuple(i for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write),
        numbers=tuple(i for i, a in enumerate(schema.arguments) if str(a.type) in _NUMBER_TYPES),
        tags=frozenset(tag.name for tag in op.tags) | _LATER_TAGS.get(op.name(), frozenset()),
        is_composite=known and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"),
        is_view=op.is_view,
    )


def bind(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of a call by name, with defaults filled in."""
    known = signature(op)
    return {**dict(zip(known.parameters, args + known.defaults[len(args) :], strict=True)), **kwargs}


@functools.cache
def has_composite_overload(op: Operator) -> bool:
    """Whether a call by its name could have gone through C++ that computed its operands."""
    overloads = [getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()]
    takes_names = ("Dimname", "dimname", "names")  # those only look a dimension up
    others = [o for o in overloads if not any(word in o._overloadname for word in takes_names)]
    return any(signature(other).is_composite for other in others)


def tags_of_any_overload(name: str) -> set[str]:
    """Empty if ATen has no operator of this name."""
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    tags = {tag.name for overload in overloads for tag in getattr(packet, overload).tags}
    return tags.union(_LATER_TAGS.get(f"aten::{name}", ()))


def is_aten(op: Any) -> bool:
    """Whether a node's operator is one of the dispatcher's, and is torch's own or jitspec's."""
    return isinstance(op, Operator) and signature(op).is_aten


def overload_name(op: Operator) -> str:
    return op._overloadname


def direct(op: Any) -> Any:
    """The callable behind an operator, without its Python wrapper."""
    return op._op if isinstance(op, Operator) else op


@functools.cache
def below_mode(op: Operator) -> Any:
    """What a dispatch mode calls to run an operator.

    A mode runs with version counting off. Most operators have counted their writes by then, but
    `_foreach_add_` and its kind leave that to the operators that they call.
    """
    if op in (torch.ops.aten.mul.Scalar, torch.ops.aten.add.Scalar):
        return functools.partial(_with_zero_tensors, direct(op))
    if not (signature(op).name.startswith("_foreach_") and signature(op).written):
        return direct(op)

    def counting(*args: Any, **kwargs: Any) -> Any:
        with _counting_versions():
            return op(*args, **kwargs)

    return counting


def _with_zero_tensors(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For operators that pass a zero tensor on. A mode turns its rules off, and a kernel would read null."""
    with _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ZeroTensor, False):
        return function(*args, **kwargs)


def namespace_of(op: Any) -> str:
    """The library of an operator or of a packet of overloads, such as "aten"."""
    return getattr(op, "overloadpacket", op)._qualified_op_name.partition("::")[0]


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator, or any overload in a packet, declares that it writes."""
    overloads = [op] if isinstance(op, Operator) else [getattr(op, name) for name in op.overloads()]
    return [
        args[index] if index < len(args) else kwargs.get(known.parameters[index])
        for known in map(signature, overloads)
        for index in known.written
    ]


def unwrap_custom(op: Any) -> Any:
    """The operator behind a function that `torch.library.custom_op` has decorated."""
    return op._opoverload if isinstance(op, CustomOp) else op


def name_of(op: Any) -> str:
    """The name of an operator or of a packet of overloads, such as "add_"."""
    return getattr(op, "overloadpacket", op).__name__


CustomOp = _private("library.CustomOpDef")
OPERATOR_WRAPPERS = (Operator, _private("_ops.OpOverloadPacket"), CustomOp)
OPERATOR_MODULES = ("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special")
BINDINGS = _C._VariableFunctions  # those of `torch`, where Python functions hide some, such as `stft`


def is_operator_binding(function: Any) -> bool:
    """Whether a builtin is one of torch's generated bindings, such as `torch.add`."""
    name = function.__name__
    return function.__module__ in OPERATOR_MODULES or (
        function.__module__ == "torch" and hasattr(_C._VariableFunctions, name)
    )


TYPED_CONSTRUCTORS = {
    torch.FloatTensor,
    torch.DoubleTensor,
    torch.LongTensor,
    torch.IntTensor,
    torch.BoolTensor,
}
InferenceGuard = _private("_C._InferenceMode")


def is_device_probe(function: Any) -> bool:
    """Whether a builtin only asks about an accelerator. Without a driver it may raise."""
    probes = ("_isCurrentStreamCapturing", "_getDeviceCount", "_isInBadFork")
    return function.__module__ == "torch._C" and function.__name__.endswith(probes)


# Tensors


def storage_id(tensor: torch.Tensor) -> int:
    return _C._storage_address(tensor)  # type: ignore[attr-defined]


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it stands for another tensor or for zeros, with no memory of its own."""
    return tensor._is_zerotensor() or not _C._has_storage(tensor)


def has_other_owner(tensor: torch.Tensor) -> bool:
    """Whether C++ holds this very tensor, as an autograd node that saved it does, or a view of it."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


is_view = _private("_C.TensorBase._is_view")
_creation_meta = _private("_C._autograd._get_creation_meta")
_ORDINARY_VIEW = _private("_C._autograd.CreationMeta.DEFAULT")


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def write_hazard(tensor: torch.Tensor) -> str | None:
    """Why autograd would refuse to record a write to it. This follows `can_mutate_inplace`."""
    base = tensor._base
    if base is None:
        return "a leaf" if tensor.is_leaf and tensor.requires_grad else None
    if _creation_meta(tensor) != _ORDINARY_VIEW:
        return "a view that autograd cannot rebase"
    return "a view of a leaf" if base.is_leaf and tensor.requires_grad else None


# What guards ask of a tensor that matters only to autograd.
AUTOGRAD_QUESTIONS = (_private("_C.TensorBase.is_inference"), is_view, write_hazard)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]


next_node_order = _private("_C._autograd._get_sequence_nr")  # of the next autograd node of this thread
increment_version = torch.autograd.graph.increment_version
set_mkldnn_enabled = _private("_C._set_mkldnn_enabled")


def version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def lower_version(tensor: torch.Tensor, count: int) -> None:
    """Python switches threads only after a call, so not between reading the version and setting it."""
    if count > 0:
        _C._autograd._unsafe_set_version_counter((tensor,), (tensor._version - count,))


def set_version(tensor: torch.Tensor, count: int | None) -> None:
    if count is not None:
        _C._autograd._unsafe_set_version_counter((tensor,), (count,))


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Plain eager torch, for jitspec's own small computations."""
    with (
        _python_dispatch._disable_current_modes(),
        without_function_modes(),
        without_autocast(),
        torch.inference_mode(False),
    ):
        yield
