"""The instructions that make a small tensor without torch, from what `host/torch_blanks.py` found."""

from __future__ import annotations

from ....host import cpython, torch_blanks
from ....host.torch_blanks import COUNTER_WORDS, IMPL_WORDS, STORAGE_WORDS
from .core import ALIGNMENT, Emitter
from .fields import ADDRESS, BITS, CACHE, NUMBER, OBJECT, POSITION, REGISTER, Array, instruction

# The word before the data has the address that `malloc` gave. Any thread may call this, without the GIL.
_FREE_DATA = """define internal void @free_data(ptr %data) nounwind {
  %before = getelementptr ptr, ptr %data, i64 -1
  %block = load ptr, ptr %before
  %free = load ptr, ptr @address.free
  call void %free(ptr %block)
  ret void
}
@address.free_data = internal global ptr @free_data"""


def _copy(m: Emitter, target: str, first_word: int, words: int) -> None:
    for start in range(0, words, 4):
        kind = f"<{min(words - start, 4)} x i64>"
        part = m.do(f"load {kind}, ptr {m.place('word', first_word + start)}, align 8")
        m.add(f"store {kind} {part}, ptr {m.at(target, 8 * start)}, align 8")


@instruction(
    into=REGISTER,
    bytes=NUMBER,
    wrap=ADDRESS,
    is_inference=ADDRESS,
    is_profiling=ADDRESS,
    if_done=POSITION,
    blank=Array(word=CACHE),
)
def allocate(m: Emitter) -> None:
    """Makes an uninitialised tensor. If memory is short or the profiler tracks it, that is left to torch."""
    layout = m.layout
    with m.when(m.test("eq", m.do(f"call i8 {m.pointer('is_profiling')}()"), 0, "i8")):
        padded = m.linear([(m.word("bytes"), 1)], ALIGNMENT)
        sizes = 8 * IMPL_WORDS, 8 * STORAGE_WORDS, 8 * COUNTER_WORDS, padded
        impl, storage, counter, block = blocks = [m.c("malloc", size) for size in sizes]
        has_all = "true"
        for address in blocks:
            has_all = m.pure(f"and i1 {has_all}, {m.is_set(address)}")
        with m.when(has_all):
            _copy(m, impl, 0, IMPL_WORDS)
            _copy(m, storage, IMPL_WORDS, STORAGE_WORDS)
            _copy(m, counter, IMPL_WORDS + STORAGE_WORDS, COUNTER_WORDS)
            _attach_data(m, storage, block)
            m.store("ptr", storage, impl, layout.storage)
            m.store("ptr", counter, impl, layout.version)
            with m.when(m.test("ne", m.do(f"call i8 {m.pointer('is_inference')}()"), 0, "i8")):
                keys = m.pure(f"and i64 {m.load('i64', impl, layout.keys)}, {layout.key_mask}")
                m.store("i64", keys, impl, layout.keys)
                m.store("ptr", "null", impl, layout.version)
                m.c("free", counter)
            handle = m.stack("ptr")  # a `TensorBase`, whose reference the Python object takes over
            m.store("ptr", impl, handle)
            m.put(m.returned(m.do(f"call ptr {m.pointer('wrap')}(ptr {handle})"), "false"))
            m.go_to(m.word("if_done"))
            m.start(m.label())  # never reached
        for address in blocks:
            m.c("free", address)


def _attach_data(m: Emitter, storage: str, block: str) -> None:
    """Aligned as torch's own is. Results of its kernels can depend on that."""
    excess = m.pure(f"and i64 {m.pure(f'ptrtoint ptr {block} to i64')}, {ALIGNMENT - 1}")
    data = m.at(block, m.linear([(excess, -1)], ALIGNMENT))
    m.store("ptr", block, data, -cpython.WORD)
    m.declare(_FREE_DATA)
    m.store("ptr", m.load("ptr", "@address.free_data"), storage, torch_blanks.DELETER)
    for offset in (m.layout.data, torch_blanks.CONTEXT):
        m.store("ptr", data, storage, offset)


@instruction(tensor=OBJECT, changes=Array(byte_offset=NUMBER, word=BITS))
def narrow(m: Emitter) -> None:
    """Gives a new tensor, which nobody else has seen, the shape, strides and offset of a part of it."""
    impl = m.load("ptr", m.obj("tensor"), m.layout.impl)
    m.each(m.length("changes"), lambda i: m.store("i64", m.word("word", i), impl, m.word("byte_offset", i)))
