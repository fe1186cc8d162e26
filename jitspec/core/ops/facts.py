"""What a row of the operator table can say. The default of each fact suits most operators."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...host.torch_private import Operator
from ...host.torch_settings import Setting
from . import risks


class Call(enum.Enum):
    """What a torch function or Tensor method does out of the dispatcher's sight."""

    DISPATCHED = enum.auto()  # nothing: the operators that it dispatches stand for it
    UNDISPATCHED = enum.auto()  # it changes a tensor or lets its memory escape, so it cannot be recorded
    METADATA = enum.auto()  # it answers from a tensor's spec
    RANK = enum.auto()  # the same, even for a nested tensor
    STRIDES = enum.auto()  # the same, and shows the strides of dimensions of size 1, which the key omits
    LIKE = enum.auto()  # it takes a tensor only for its shape, dtype or device
    COPIES_DATA = enum.auto()  # it makes a tensor from a list or an array
    SHARES_DATA = enum.auto()  # the same, and may use the array's own memory
    READS_TENSORS = enum.auto()  # its C++ reads the values in a tensor
    READS_OPTIONS = enum.auto()  # the same, for any tensor after the first
    GET_ITEM = enum.auto()
    SET_ITEM = enum.auto()
    TO_NUMBER = enum.auto()
    TO_LIST = enum.auto()
    TO_ARRAY = enum.auto()
    DETACHES = enum.auto()
    SETS_REQUIRES_GRAD = enum.auto()


class Composite(enum.Enum):
    """Why the parts of a composite operator must not be recorded. See `trace/tensors/composites.py`."""

    ONE_NODE = enum.auto()  # they differ under a dispatch mode, or would be thousands
    QUANTILE = enum.auto()  # they would not check a tensor of quantiles
    SPECTRUM = enum.auto()  # they would also compute the vectors, which is slower and rounds differently


class AddedTerm(enum.Enum):
    """Under a dispatch mode this is added out of place, so it widens the result where eager would raise."""

    BIAS = enum.auto()
    ATTENTION_MASK = enum.auto()


class FloatOperand(enum.Enum):
    """Which values a float argument may take, if it only enters arithmetic."""

    ANY = enum.auto()
    MUST_FIT = enum.auto()  # the operator raises unless the result's dtype can hold it


class Region(enum.Enum):
    """The elements that a write changes, by the arguments that say which. See `runtime/undo/writes.py`."""

    ITEM = enum.auto()  # x[key]
    INDICES = enum.auto()  # x[tuple(indices)]
    SLICES = enum.auto()  # x.index_select(dim, index)
    ROWS = enum.auto()  # x[indices]
    GATHERED = enum.auto()  # x.gather(dim, index)
    MASKED = enum.auto()  # x[mask]
    FLAT = enum.auto()  # x.take(index)


class Op(NamedTuple):
    """What is known of one name, in all of its overloads and in its in-place variant."""

    # Recording a call of the torch function or Tensor method of this name

    call: Call = Call.DISPATCHED
    converts_to: type | None = None  # what `Call.TO_NUMBER` applies to `item()`
    composite: Composite | None = None
    derives: str | None = None  # in `trace/sizes/composites.py`: how its C++ uses sizes, if it cannot say
    only_checks: bool = False  # its C++ reads tensor values only to decide whether to raise
    writes_without_grad: bool = False  # it has no autograd node of its own, but writes under `no_grad`
    added_term: AddedTerm | None = None
    is_dropout: bool = False  # at a rate of 0, or outside training, it returns its argument
    floats: FloatOperand | None = None  # if set, a float that varies between calls can be its operand

    # What it does

    risks: risks.Rule = risks.from_tags  # whether other values can make it raise, or change its shapes
    writes_only: Region | None = None  # in place, it leaves the rest of its first argument alone
    writes_statistics: bool = False  # it updates `running_mean` and `running_var`, which its schema omits
    overwrites: bool = False  # in place, it sets each element once, as a pointwise operator does
    in_place_is_view: bool = False  # `x.t_()` has the effect of `x = x.t()`
    differentiable: bool = True  # False if it takes a tensor only for its shape, and gives no history
    uninitialised: bool = False  # its result holds whatever was in memory
    is_fill: bool = False  # its result is one repeated number, which is cheaper to make than to load
    filled_by: Operator | None = None  # it is `empty_like`, then this random operator
    takes_pivots: bool = False  # its second operand counts rows from 1, so zeros would make it raise
    gates: int = 0  # of each cell, if it is a whole recurrent layer

    # What it depends on besides its arguments' specs and values

    reads_strides: bool = False  # even those of dimensions of size 1, if only to raise
    follows_format: bool = False  # it lays its result out by the memory format of an operand
    kernel_settings: tuple[Setting, ...] = ()  # these choose its errors, or its result's layout or content
    decomposition_settings: tuple[Setting, ...] = ()  # these chose it, among the parts of a composite
    rounding_settings: tuple[Setting, ...] = ()  # at "bf16", these let it round float32 operands

    # The rule for the shapes of its results, or that rule's name in `core/shapes`
    shape: str | Callable[..., Any] | None = None

    # Running it

    # The rule that lowers it to native code, or that rule's name in `backends/native/lower/rules`.
    native: str | Callable[..., None] | None = None
    # The same for complex tensors. Or else the arguments in which it is linear, with real coefficients, so
    # that `native` serves the real and the imaginary parts in turn.
    native_complex: str | None = None
    linear_in: tuple[int, ...] | None = None
    stores_pairs: bool = False  # its kernel can interleave those parts at no extra cost
    # Torch's Python binding for an overload. It parses arguments in about half the time of `torch.ops`.
    bindings: Mapping[Operator, Callable[..., Any]] = {}

    # Saved programs

    saved: bool = False  # they may call it: it touches no file, process or setting, and takes no address
    saved_since: int = 1  # the oldest format that may
    load_check: str | None = None  # in `saved/preconditions.py`: checks what its kernel takes on trust
    compares: bool = False  # it returns a Python bool, which meta tensors cannot compute
    is_ragged: bool = False  # meta tensors do not give the shapes that the CPU does
