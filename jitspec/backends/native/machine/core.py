"""The machine's dispatch loop and private memory, and the pieces that instructions are written with."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ....host import cpython, torch_layout
from ..codegen.text import Code, Index
from ..codegen.vectors import FAILED, SLOTS, TURN
from .c_api import ObjectCode
from .fields import Instruction


class Header(NamedTuple):
    """The words that begin a table. Offsets are into the call's private memory, which the registers begin."""

    registers: int  # how many: a multiple of `REGISTER_GROUP`
    size: int  # of the private memory
    slots_offset: int
    arguments_offset: int  # room for the arguments of a `call`
    scratch_offset: int
    is_failure: int  # the address of a function that tells a failed check from any other exception


SCRATCH, ONE = 0, 1  # the slots that hold the address of the scratch memory, and the number one
# Bytes of private memory that are kept for the next call. That saves it the page faults of a fresh block,
# at the price of memory that stays in use.
MAX_SPARE = 64 << 20
REGISTER_GROUP = 16  # so many registers are tested at once when a call ends
ALIGNMENT = 64  # of scratch memory: a cache line, and the widest vector


class Emitter(ObjectCode):
    """Writes the machine as one LLVM function. An instruction's `emit` gets it as `m`."""

    _instruction: Instruction  # the one being written

    def __init__(self, layout: torch_layout.TensorLayout) -> None:
        super().__init__("ptr", "ptr %owner, ptr %arguments, i64 %count")
        self.layout = layout
        self._jumps: list[str] = []
        self._ended = ""  # the last block that ended in a jump
        self._lengths: dict[str, str] = {}  # of the current instruction's arrays
        self.program = self.c("PyByteArray_AsString", self.load("ptr", "%owner", cpython.TUPLE_ITEMS))
        self.result, self.handler, self.thread = (self.stack("ptr") for _ in range(3))
        self.clean_up, self.deadline, self.work = (self.stack("i64") for _ in range(3))
        self.in_guards = self.stack("i64")  # not zero among the guards of a `snapshot`
        self._question = self.stack("[3 x ptr]")  # see `ask`
        # The bytes that the call has asked for, and a linked list of the further blocks that it needed.
        self._used, self._blocks, self._block_count = self.stack("i64"), self.stack("ptr"), self.stack("i64")
        self.context = self.stack("[4 x i64]")
        self.registers, self._size = self._take_memory()
        self.slots = self.at(self.registers, self.header("slots_offset"))

    def header(self, name: str) -> str:
        """It is read at each use, which leaves the processor's registers to what every instruction needs."""
        return self.load("i64", self.program, 8 * Header._fields.index(name))

    def run(self, instructions: list[Instruction]) -> Code:
        self._initialise()
        self._jump(self.at(self.program, 8 * len(Header._fields)))
        labels = [self.label() for _ in instructions]
        for label, instruction in zip(labels, instructions, strict=True):
            self.start(label)
            with self.scope():
                self._instruction = instruction
                self._lengths = {name: self.word(name) for name in instruction.arrays}
                instruction.emit(self)
                if self.block != self._ended:
                    self._jump(self._next_instruction())
        shared = {"ask": self._ask, "raised": self._raised, "failed": self._failed, "leave": self._leave}
        for label, emit_block in shared.items():
            self.start(label)
            with self.scope():
                emit_block()
        self.start("no_memory")
        self.add(f"ret ptr {self.c('PyErr_NoMemory')}")
        self.start("dispatch")
        self.add(f"%pc = phi ptr {', '.join(self._jumps)}")
        cases = " ".join(f"i64 {opcode}, label %{label}" for opcode, label in enumerate(labels))
        self.add(f"switch i64 {self.load('i64', '%pc')}, label %nowhere [{cases}]")
        self.start("nowhere")
        self.add("unreachable")
        return self.finish()

    def _take_memory(self) -> tuple[str, str]:
        """The call's private memory and its size. The GIL protects the one spare block."""
        self.declare("@spare = internal global ptr null")
        self.declare("@spare_size = internal global i64 0")
        self.declare("@next_size = internal global i64 0")  # see `_free_blocks`
        spare, spare_size = self.load("ptr", "@spare"), self.load("i64", "@spare_size")
        needed, advised = self.header("size"), self.load("i64", "@next_size")
        wanted = self.select(self.test("ugt", advised, needed), advised, needed)
        self.store("i64", 0, "@next_size")
        self.store("ptr", "null", "@spare")
        self.store("i64", 0, "@spare_size")

        def allocate() -> str:
            self.c("free", spare)
            return self.c("aligned_alloc", ALIGNMENT, wanted)

        is_small = self.test("ult", spare_size, wanted)
        memory = self.either("ptr", spare, is_small, allocate)
        self.check(self.is_set(memory), "no_memory")
        return memory, self.select(is_small, wanted, spare_size)

    def more_memory(self, nbytes: str) -> str:
        """Room after the fixed part of the private memory, or a new block, or else a failed check."""
        self.check(self.test("ult", nbytes, 1 << 62))
        padded = self.pure(f"and i64 {self.linear([(nbytes, 1)], ALIGNMENT - 1)}, {-ALIGNMENT}")
        start = self.load("i64", self._used)
        end = self.linear([(padded, 1)], start)
        self.store("i64", end, self._used)

        def allocate() -> str:
            block = self.c("aligned_alloc", ALIGNMENT, self.linear([(padded, 1)], ALIGNMENT))
            self.check(self.is_set(block))
            self.store("ptr", self.load("ptr", self._blocks), block)
            self.store("ptr", block, self._blocks)
            self.store("i64", self.linear([(self.load("i64", self._block_count), 1)], 1), self._block_count)
            return self.at(block, ALIGNMENT)

        return self.either("ptr", self.at(self.registers, start), self.test("ugt", end, self._size), allocate)

    def _free_blocks(self) -> None:
        """Also have the next call replace the spare block by one with room for all this, and to grow."""

        def free_first(index: Index, carried: list[str]) -> None:
            block = self.load("ptr", self._blocks)
            self.store("ptr", self.load("ptr", block), self._blocks)
            self.c("free", block)

        count = self.load("i64", self._block_count)
        with self.when(self.test("ne", count, 0), rarely=True):
            self.loop(0, count, free_first)
            used = self.load("i64", self._used)
            roomy = self.smaller(self.linear([(used, 2)]), MAX_SPARE)
            self.store("i64", self.select(self.test("ule", used, MAX_SPARE), roomy, 0), "@next_size")

    def _initialise(self) -> None:
        self.c("memset", self.registers, 0, self.linear([(self.header("registers"), 8)]))
        for offset in (0, 8):  # `args` and `kwargs`
            self.store("ptr", self.keep(self.load("ptr", "%arguments", offset)), self.registers, offset)
        self.store("ptr", self.at(self.registers, self.header("scratch_offset")), self.slots, 8 * SCRATCH)
        self.store("i64", 1, self.slots, 8 * ONE)
        self.store("ptr", "null", self.result)
        self.store("ptr", "null", self.thread)
        self.store("ptr", "null", self._blocks)
        self.store("i64", self.header("size"), self._used)
        for variable in (self.clean_up, self.deadline, self.work, self.in_guards, self._block_count):
            self.store("i64", 0, variable)
        self.store("ptr", self.slots, self.context, SLOTS)
        self.store("i64", 0, self.context, FAILED)
        self.store("i64", 0, self.context, TURN)

    def ask(self, predicate: str, obj: str = "null") -> None:
        """End the instruction with a check of what a Python function returns. All share the code for that."""
        for index, part in enumerate((predicate, obj, self._next_instruction())):
            self.store("ptr", part, self._question, 8 * index)
        self.add("br label %ask")
        self.start(self.label())  # never reached

    def _ask(self) -> None:
        in_guards = self.load("i64", self.in_guards)
        self.store("i64", self.pure(f"or i64 {in_guards}, {self.linear([(in_guards, 2)])}"), self.in_guards)
        predicate, obj, following = (self.load("ptr", self._question, offset) for offset in (0, 8, 16))
        arguments, count = self.at(self._question, 8), self.select(self.is_set(obj), 1, 0)
        answer = self.returned(self.c("PyObject_Vectorcall", predicate, arguments, count, "null"))
        is_true = self.c("PyObject_IsTrue", answer)
        self.release(answer)
        self.check(self.test("eq", is_true, 1, "i32"))
        self._jump(following)

    def _raised(self) -> None:
        """Ask whether the exception is a failed check, or has to reach the caller."""
        parts = self.stack("[3 x ptr]")
        places = [self.at(parts, offset) for offset in (0, 8, 16)]  # type, exception and traceback
        self.c("PyErr_Fetch", *places)
        self.c("PyErr_NormalizeException", *places)
        kind, error, traceback = (self.load("ptr", place) for place in places)
        predicate = self.pure(f"inttoptr i64 {self.header('is_failure')} to ptr")
        count = self.select(self.is_set(traceback), 2, 1)  # its arguments are the exception and the traceback
        answer = self.c("PyObject_Vectorcall", predicate, places[1], count, "null")
        with self.when(self.is_set(answer)):
            is_failure = self.test("ne", self.c("PyObject_IsTrue", answer), 0, "i32")
            self.release(answer)
            with self.when(self.pure(f"xor i1 {is_failure}, true")):
                self.c("PyErr_Restore", kind, error, traceback)
                self.check("false", "leave")
        for part in (kind, error, traceback):
            self.release(part)
        self.add(f"br i1 {self.is_set(answer)}, label %failed, label %leave")

    def _failed(self) -> None:
        self.store("i64", 0, self.context, FAILED)  # the handler may run kernels
        self._jump(self.load("ptr", self.handler))

    def _leave(self) -> None:
        position = self.load("i64", self.clean_up)
        with self.when(self.test("ne", position, 0), rarely=True):
            self.store("i64", 0, self.clean_up)
            self.go_to(position)
            self.start(self.label())  # never reached
        self.loop(0, self.header("registers"), self._release_group, step=REGISTER_GROUP)
        self._free_blocks()
        is_wanted = self.same(self.load("ptr", "@spare"), "null")
        is_kept = self.pure(f"and i1 {is_wanted}, {self.test('ule', self._size, MAX_SPARE)}")
        with self.when(is_kept):
            self.store("ptr", self.registers, "@spare")
            self.store("i64", self._size, "@spare_size")
        with self.when(self.pure(f"xor i1 {is_kept}, true"), rarely=True):
            self.c("free", self.registers)
        self.add(f"ret ptr {self.load('ptr', self.result)}")

    def _release_group(self, first: Index, carried: list[str]) -> None:
        """Only the registers that are filled. Most are not, if a snapshot has stood for the guards."""
        vector, mask = f"<{REGISTER_GROUP} x ptr>", f"i{REGISTER_GROUP}"
        group = self.do(f"load {vector}, ptr {self.register(first)}, align 8")
        lanes = self.test("ne", group, "zeroinitializer", vector)
        bits = self.pure(f"bitcast <{REGISTER_GROUP} x i1> {lanes} to {mask}")
        filled = self.pure(f"zext {mask} {bits} to i64")

        def release_lowest(index: Index, left: list[str]) -> list[str]:
            lane = self.call("i64", "llvm.cttz.i64", ("i64", left[0]), ("i1", "true"))
            self.release(self.load("ptr", self.register(self.linear([(lane, 1)], first))))
            return [self.pure(f"and i64 {left[0]}, {self.linear([(left[0], 1)], -1)}")]

        self.loop_if_any(
            0, self.call("i64", "llvm.ctpop.i64", ("i64", filled)), release_lowest, [("i64", filled)]
        )

    # Control

    def each(self, count: Index, body: Callable[[Index], None], start: Index = 0) -> None:
        """A loop that may be empty."""
        with self.when(self.test("slt", start, count)):
            self.loop(start, count, lambda index, _: body(index))

    def _jump(self, address: str) -> None:
        self._jumps.append(f"[{address}, %{self.block}]")
        self.add("br label %dispatch")
        self._ended = self.block

    def leave(self) -> None:
        self.add("br label %leave")
        self._ended = self.block

    def go_to(self, position: Index) -> None:
        self._jump(self.at(self.program, position, "i64"))

    def branch(self, condition: str, field: str) -> None:
        """Go to the position in `field` if the condition holds, or else carry on."""
        target = self.at(self.program, self.word(field), "i64")
        self._jump(self.select(condition, target, self._next_instruction(), "ptr"))

    # The fields of the current instruction. A field of an array takes the `index` of the record.

    def length(self, array: str) -> str:
        return self._lengths[array]

    def place(self, field: str, index: Index | None = None) -> str:
        """The address of a field's word."""
        instruction = self._instruction
        if index is None:
            return self.at("%pc", 8 * instruction.offsets[field])
        before: list[tuple[Index, int]] = []  # the length and the record's bytes of each earlier array
        for name, array in instruction.arrays.items():
            record_bytes = 8 * len(array.fields)
            if field in array.fields:
                first = 1 + len(instruction.offsets) + list(array.fields).index(field)
                return self.at("%pc", self.linear([*before, (index, record_bytes)], 8 * first))
            before.append((self.length(name), record_bytes))
        raise KeyError(field)

    def _next_instruction(self) -> str:
        instruction = self._instruction
        arrays = [(self.length(name), 8 * len(array.fields)) for name, array in instruction.arrays.items()]
        return self.at("%pc", self.linear(arrays, 8 * (1 + len(instruction.offsets))))

    def word(self, field: str, index: Index | None = None, kind: str = "i64") -> str:
        return self.load(kind, self.place(field, index))

    def pointer(self, field: str, index: Index | None = None) -> str:
        return self.word(field, index, "ptr")

    def number(self, field: str, index: Index | None = None) -> str:
        """The value of an `INTEGER` field."""
        word = self.word(field, index)
        in_slot = self.test("slt", word, 0)
        slot = self.select(in_slot, self.pure(f"xor i64 {word}, -1"), 0)
        return self.select(in_slot, self.load("i64", self.at(self.slots, slot, "ptr")), word)

    def flag(self, field: str, index: Index | None = None) -> str:
        return self.test("ne", self.word(field, index), 0)

    def register(self, number: Index) -> str:
        return self.at(self.registers, number, "ptr")

    def obj(self, field: str, index: Index | None = None) -> str:
        word, place = self.word(field, index), self.place(field, index)
        in_register, register = self.pure(f"trunc i64 {word} to i1"), self.pure(f"lshr i64 {word}, 1")
        return self.load("ptr", self.select(in_register, self.register(register), place, "ptr"))

    def slot(self, field: str, index: Index | None = None) -> str:
        return self.at(self.slots, self.word(field, index), "ptr")

    def put(self, obj: str) -> None:
        """Hand a reference to the register that the field `into` names."""
        self.store("ptr", obj, self.register(self.word("into")))

    # Exceptions

    def returned(self, obj: str, may_fail: str = "true") -> str:
        """After a call into Python. With `may_fail`, an exception of the call's own is a failed check."""
        with self.when(self.same(obj, "null"), rarely=True):
            self.check(may_fail, "leave")
            self.check("false", "raised")
        return obj
