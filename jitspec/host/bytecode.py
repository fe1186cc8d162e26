"""Decodes the bytecode of CPython 3.11 to 3.15 into the few actions that the tracer knows."""

from __future__ import annotations

import dis
import functools
import itertools
import opcode
import types
import weakref
from typing import Any, NamedTuple

from .cpython import VERSION


class Decoded(NamedTuple):
    """One instruction: what it does, its argument, and the slot above the top of the stack."""

    action: str | None  # None if it touches nothing but its own frame
    argument: Any
    top: int


class CallShape(NamedTuple):
    argument_count: int  # including those with keywords
    keywords: tuple[str, ...] | None  # None if they lie on the stack


class Formatting(NamedTuple):
    convert: Any  # `str`, `repr`, `ascii` or None
    has_spec: bool


class _Raw(NamedTuple):
    name: str
    number: int  # its argument
    end: int  # the offset of the next instruction


def _each(action: str | None, names: str, argument: Any = None) -> dict[str, tuple[str | None, Any]]:
    return dict.fromkeys(names.split(), (action, argument))


# From 3.15 a loop keeps an iterator and an empty slot, or else a sequence and a position in it.
_ITERATOR_SLOTS = 1 if VERSION < (3, 15) else 2
# An argument of None stands for the instruction's own. Unlisted instructions make a call run eagerly.
_ACTIONS = {
    **_each(
        None,
        """NOP RESUME CACHE POP_TOP PUSH_NULL COPY SWAP PRECALL KW_NAMES LOAD_CONST RETURN_CONST
        LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR LOAD_FAST_LOAD_FAST STORE_FAST DELETE_FAST
        STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST MAKE_CELL LOAD_CLOSURE COPY_FREE_VARS
        SET_FUNCTION_ATTRIBUTE BUILD_TUPLE BUILD_LIST BUILD_CONST_KEY_MAP LIST_APPEND
        LIST_TO_TUPLE JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT POP_JUMP_IF_NONE
        POP_JUMP_IF_NOT_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
        POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE RETURN_VALUE RETURN_GENERATOR
        END_FOR END_SEND CLEANUP_THROW PUSH_EXC_INFO POP_EXCEPT CHECK_EXC_MATCH RERAISE
        RAISE_VARARGS LOAD_ASSERTION_ERROR WITH_EXCEPT_START INTRINSIC_LIST_TO_TUPLE
        INTRINSIC_STOPITERATION_ERROR NOT_TAKEN POP_ITER LOAD_SMALL_INT LOAD_COMMON_CONSTANT
        LOAD_FAST_BORROW LOAD_FAST_BORROW_LOAD_FAST_BORROW""",
    ),
    **_each("load_global", "LOAD_GLOBAL"),
    **_each("store_global", "STORE_GLOBAL"),
    **_each("load_cell", "LOAD_DEREF"),
    **_each("store_cell", "STORE_DEREF"),
    **_each("load_attribute", "LOAD_ATTR LOAD_METHOD IMPORT_FROM"),
    **_each("load_super_attribute", "LOAD_SUPER_ATTR"),
    **_each("store_attribute", "STORE_ATTR"),
    **_each("delete_attribute", "DELETE_ATTR"),
    **_each("load_item", "BINARY_SUBSCR", 1),
    **_each("load_item", "BINARY_SLICE", 2),
    **_each("store_item", "STORE_SUBSCR", 1),
    **_each("store_item", "STORE_SLICE", 2),
    **_each("delete_item", "DELETE_SUBSCR"),
    **_each("contains", "CONTAINS_OP"),
    **_each("identity", "IS_OP"),
    **_each("binary", "BINARY_OP COMPARE_OP"),
    **_each("compare_and_test", "COMPARE_TO_BOOL"),
    **_each("negate", "UNARY_NEGATIVE"),
    **_each("call", "CALL CALL_KW"),
    # Its argument tells whether there is a slot for keyword arguments. From 3.14 there always is.
    **_each("call_unpacked", "CALL_FUNCTION_EX", None if VERSION < (3, 14) else 1),
    **_each("make_function", "MAKE_FUNCTION"),
    **_each("import_name", "IMPORT_NAME"),
    **_each("enter_context", "BEFORE_WITH"),
    **_each("next_item", "FOR_ITER", _ITERATOR_SLOTS),
    **_each("next_item", "SEND", _ITERATOR_SLOTS + 1),
    **_each("suspend", "YIELD_VALUE"),
    **_each("build_map", "BUILD_MAP"),
    **_each("map_add", "MAP_ADD"),
    **_each("match_class", "MATCH_CLASS"),
    **_each("merge", "DICT_MERGE DICT_UPDATE"),
    **_each(
        "truth",
        """TO_BOOL UNARY_NOT POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_TRUE
        POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE
        JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP""",
    ),
    **_each("unpack", "GET_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND"),
    **_each("iterate", "GET_YIELD_FROM_ITER GET_LEN MATCH_SEQUENCE MATCH_MAPPING"),
    **_each("invert", "UNARY_INVERT"),
    **_each("use", "UNARY_POSITIVE INTRINSIC_UNARY_POSITIVE SET_ADD SET_UPDATE MATCH_KEYS", 1),
    **_each("use", "BUILD_SET"),
    **_each("build_slice", "BUILD_SLICE"),
    **_each("format", "FORMAT_VALUE CONVERT_VALUE"),
    **_each("format", "FORMAT_SIMPLE", Formatting(None, has_spec=False)),
    **_each("format", "FORMAT_WITH_SPEC", Formatting(None, has_spec=True)),
    **_each("build_string", "BUILD_STRING"),
}
_LAST = {"RETURN_VALUE", "RETURN_CONST", "RERAISE", "RAISE_VARARGS"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"}
_IDLE = {"RESUME", "NOP", "RETURN_VALUE", "RETURN_CONST", *_CONSTANTS}
# What 3.14 has for BEFORE_WITH, after a copy of the manager. The first loads `__exit__`.
_ENTERING = ("LOAD_SPECIAL", "SWAP", "SWAP", "LOAD_SPECIAL", "CALL")
_EXIT_METHOD = 1  # the argument of that one
_COMPARE_TO_BOOL = 16  # a flag of COMPARE_OP, which then also takes the truth of its result
_FORMAT_HAS_SPEC = 4  # a flag of FORMAT_VALUE
_CONVERSIONS = (None, str, repr, ascii)  # by the bits below that flag, as in CONVERT_VALUE
_GOTO = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_JUMPS = {dis.opname[number] for number in dis.hasjrel} - {"END_ASYNC_FOR"}  # it only names its loop
_NAMED = {dis.opname[number] for number in dis.hasname}
# How many low bits of an argument are flags and not the index, as in `dis`.
_FLAG_BITS = {
    "LOAD_GLOBAL": 1,
    "LOAD_ATTR": 0 if VERSION == (3, 11) else 1,
    "LOAD_SUPER_ATTR": 2,
    "IMPORT_NAME": 0 if VERSION < (3, 15) else 2,
    "COMPARE_OP": {(3, 11): 0, (3, 12): 4}.get(VERSION, 5),
}
_CACHE = dis.opmap.get("CACHE")  # fills the space that an instruction keeps for its inline cache
_BINARY_SYMBOLS = [symbol for _name, symbol in getattr(opcode, "_nb_ops", ())]
_INTRINSICS = getattr(opcode, "_intrinsic_1_descs", ())  # from 3.12
_decoded: dict[int, tuple[dict[int, Decoded], weakref.ref[types.CodeType]]] = {}


def decode(code: types.CodeType) -> dict[int, Decoded]:
    """The instructions of `code` by the offset (`f_lasti`) at which their trace event arrives."""
    if id(code) not in _decoded:
        # The callback is all C, because Python would drop an interruption that came in it.
        _decoded[id(code)] = _decode(code), weakref.ref(code, functools.partial(_decoded.pop, id(code)))
    instructions, _reference = _decoded[id(code)]
    return instructions


def is_raise(code: types.CodeType, offset: int) -> bool:
    """Whether an instruction raises what Python code chose to: a `raise`, or a generator's `throw`."""
    return dis.opname[code.co_code[offset]] in ("RAISE_VARARGS", "RERAISE", "YIELD_VALUE", "RETURN_GENERATOR")


def only_tests_for_none(frame: types.FrameType) -> bool:
    """Whether all that becomes of the running instruction's result is `is None` or `is not None`."""
    later = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    first = next(later)
    if first.opname in _CONSTANTS and first.argrepr == "None":
        return next(later).opname == "IS_OP"
    return first.opname.startswith("POP_JUMP") and first.opname.endswith("_NONE")


def loads_to_call(frame: types.FrameType, name: str) -> bool:
    """Whether the running instruction loads the attribute `name` only to call it, as in `obj.name(x)`."""
    code, offset = frame.f_code, frame.f_lasti
    data = code.co_code
    operation, number = dis.opname[data[offset]], data[offset + 1]
    if operation == "LOAD_METHOD" or (operation == "LOAD_ATTR" and VERSION > (3, 11) and number & 1):
        if dis.opname[data[offset - 2]] == "EXTENDED_ARG":
            number |= data[offset - 1] << 8
        return _argument(code, operation, number) == name
    return False


def discards_result(frame: types.FrameType) -> bool:
    """Whether the running instruction is a statement of its own."""
    code, position = frame.f_code.co_code, frame.f_lasti
    while dis.opname[code[position]] == "EXTENDED_ARG":
        position += 2
    position += 2
    while code[position] == _CACHE:
        position += 2
    return dis.opname[code[position]] == "POP_TOP"


def has_bare_except(code: types.CodeType) -> bool:
    return ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(_operations(code))


def may_catch(frame: types.FrameType) -> bool:
    """Whether the running instruction has a handler, in a function that has an `except` clause."""
    code = frame.f_code
    return has_handler(code, frame.f_lasti) and (
        "CHECK_EXC_MATCH" in _operations(code) or has_bare_except(code)
    )


def _operations(code: types.CodeType) -> list[str]:
    return [dis.opname[operation] for operation in code.co_code[::2]]


def does_nothing(code: types.CodeType) -> bool:
    """Whether it only returns a constant."""
    return all(instruction.opname in _IDLE for instruction in dis.get_instructions(code))


def iterates_unseen(code: types.CodeType) -> bool:
    """From 3.15 a generator expression calls `iter` on its argument, before its frame sends any event."""
    return VERSION >= (3, 15) and code.co_varnames[:1] == (".0",)


def has_handler(code: types.CodeType, offset: int) -> bool:
    """Whether an instruction is inside a `try` or `with` block."""
    targets = [handler.target for handler in _handlers(code) if handler.start <= offset < handler.end]
    # From 3.12 each generator has a handler of its own, which turns StopIteration into an error.
    return any(dis.opname[code.co_code[target]] != "CALL_INTRINSIC_1" for target in targets)


def _decode(code: types.CodeType) -> dict[int, Decoded]:
    instructions = _unpack(code)
    depths = _stack_depths(instructions, _handlers(code))
    locals_count = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    decoded, keywords, resume_at = {}, (), 0
    for offset, depth in sorted(depths.items()):
        if offset < resume_at:
            continue
        name, number = _plain_name(instructions[offset]), instructions[offset].number
        if name == "LOAD_SPECIAL" and (end := _end_of_entering(instructions, offset)):
            name, resume_at = "BEFORE_WITH", end  # one verdict lasts until `__enter__` has returned
        action, argument = _ACTIONS.get(name, ("unknown", name))
        if name == "KW_NAMES":
            keywords = code.co_consts[number]
        elif action == "call":
            argument = CallShape(number, None if name == "CALL_KW" else keywords)
            keywords = ()
        elif name in ("FORMAT_VALUE", "CONVERT_VALUE"):
            argument = Formatting(_CONVERSIONS[number % _FORMAT_HAS_SPEC], bool(number & _FORMAT_HAS_SPEC))
        elif action is not None and argument is None:
            argument = _argument(code, instructions[offset].name, number)
        decoded[offset] = Decoded(action, argument, locals_count + depth)
    return decoded


def _plain_name(instruction: _Raw) -> str:
    """Where the argument chooses among operations, the table's name for this one."""
    name, number, _end = instruction
    if name == "CALL_INTRINSIC_1":
        return _INTRINSICS[number]
    if name == "BINARY_OP" and _BINARY_SYMBOLS[number] == "[]":
        return "BINARY_SUBSCR"
    if name == "COMPARE_OP" and number & _COMPARE_TO_BOOL and VERSION >= (3, 13):
        return "COMPARE_TO_BOOL"
    if name == "GET_ITER" and number and VERSION >= (3, 15):
        return "GET_YIELD_FROM_ITER"
    return name


def _end_of_entering(instructions: dict[int, _Raw], offset: int) -> int | None:
    """The offset after the instructions that enter a `with` block, if they start here."""
    if instructions[offset].number != _EXIT_METHOD:
        return None
    for expected in _ENTERING:
        name, _number, offset = instructions[offset]
        if name != expected:
            return None
    return offset


def _argument(code: types.CodeType, name: str, number: int) -> str | int:
    """The name or the operator's symbol that an argument stands for, or else the number itself."""
    index = number >> _FLAG_BITS.get(name, 0)
    if name in _NAMED:
        return code.co_names[index]
    if name == "COMPARE_OP":
        return dis.cmp_op[index]
    return _BINARY_SYMBOLS[index] if name == "BINARY_OP" else number


def _unpack(code: types.CodeType) -> dict[int, _Raw]:
    """The instructions by offset. `dis` also describes each one, which more than doubles the time.

    An instruction with EXTENDED_ARG prefixes starts at the first of them, which is where its event comes.
    """
    data, instructions = code.co_code, {}
    start = position = number = 0
    while position < len(data):
        name = dis.opname[data[position]]
        number = number << 8 | data[position + 1]
        position += 2
        if name != "EXTENDED_ARG":
            while position < len(data) and data[position] == _CACHE:
                position += 2
            instructions[start] = _Raw(name, number, position)
            start, number = position, 0
    return instructions


def _handlers(code: types.CodeType) -> list[Any]:
    return dis.Bytecode(code).exception_entries if code.co_exceptiontable else []  # type: ignore[attr-defined]


def _stack_depths(instructions: dict[int, _Raw], handlers: list[Any]) -> dict[int, int]:
    """The depth of the value stack before each reachable instruction. Frames do not record it after 3.11."""
    depths: dict[int, int] = {}
    pending = [(0, 0)]
    for handler in handlers:  # it starts with the exception, and perhaps the offset at which that was raised
        pending.append((handler.target, handler.depth + (2 if handler.lasti else 1)))
    while pending:
        offset, depth = pending.pop()
        while offset not in depths:
            depths[offset] = depth
            name, number, end = instructions[offset]
            if name in _JUMPS:
                target = end - 2 * number if "BACKWARD" in name else end + 2 * number
                pending.append((target, depth + _stack_effect(name, number, jump=True)))
            if name in _LAST or name in _GOTO:
                break
            offset, depth = end, depth + _stack_effect(name, number, jump=False)
    return depths


def _stack_effect(name: str, number: int, jump: bool) -> int:
    if name == "RETURN_GENERATOR":
        return 1  # the value sent on the first resumption
    if name == "PRECALL":  # `dis` books the arguments here, but CALL pops them
        return 0
    if name == "CALL":
        return -1 - number
    operation = dis.opmap[name]
    return dis.stack_effect(operation, number if operation >= dis.HAVE_ARGUMENT else None, jump=jump)
