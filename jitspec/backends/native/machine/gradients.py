"""Instructions for the leaves of a backward pass. `host/torch_leaves.py` finds the offsets that they take."""

from __future__ import annotations

from collections.abc import Callable

from ....host.cpython import SIZE
from ..codegen.text import Index
from .core import Emitter
from .fields import ADDRESS, NUMBER, OBJECT, POSITION, REGISTER, Array, instruction

_COUNTS = 8  # where an `intrusive_ptr_target` counts its owners, after its table of virtual functions


def _any_bits(m: Emitter, array: str, load: Callable[[Index], str]) -> str:
    def combine(index: Index, bits: list[str]) -> list[str]:
        return [m.pure(f"or i64 {bits[0]}, {load(index)}")]

    return m.loop(0, m.length(array), combine, [("i64", "0")])[0]


@instruction(
    tensor=OBJECT,
    predicate=ADDRESS,
    accumulator=NUMBER,
    pointers=Array(pointer=NUMBER),
    flags=Array(flag=NUMBER),
    node_pointers=Array(node_pointer=NUMBER),
)
def plain_leaf(m: Emitter) -> None:
    """Passes if these fields of a tensor's autograd data are all zero. If not, the predicate decides."""
    tensor = m.obj("tensor")
    meta = m.load("ptr", m.load("ptr", tensor, m.layout.impl), m.layout.autograd)
    with m.when(m.is_set(meta)):

        def flag(index: Index) -> str:
            byte = m.load("i8", meta, m.word("flag", index))
            return m.pure(f"zext i8 {byte} to i64")

        pointers = _any_bits(m, "pointers", lambda i: m.load("i64", meta, m.word("pointer", i)))
        flags = _any_bits(m, "flags", flag)
        node = m.load("ptr", meta, m.word("accumulator"))

        def in_node() -> str:
            return _any_bits(m, "node_pointers", lambda i: m.load("i64", node, m.word("node_pointer", i)))

        in_tensor = m.pure(f"or i64 {pointers}, {flags}")
        node_hooks = m.either("i64", "0", m.is_set(node), in_node)
        bits = m.pure(f"or i64 {in_tensor}, {node_hooks}")
        with m.when(m.test("ne", bits, 0), rarely=True):
            m.ask(m.pointer("predicate"), tensor)


@instruction(
    into=REGISTER,
    gradient=OBJECT,
    bytes=NUMBER,
    references=NUMBER,
    weak_references=NUMBER,
    impl_counts=NUMBER,
    storage_counts=NUMBER,
    version_counts=NUMBER,
    deleter_offset=NUMBER,
    deleter=NUMBER,
    if_done=POSITION,
)
def recycle(m: Emitter) -> None:
    """Takes an old gradient for a new tensor, if nothing but its leaf and this call could tell."""
    layout, gradient = m.layout, m.obj("gradient")
    impl = m.load("ptr", gradient, layout.impl)
    storage, version = m.load("ptr", impl, layout.storage), m.load("ptr", impl, layout.version)
    # An inference tensor has no version counter, and so differs here.
    version_counts = m.either("i64", "0", m.is_set(version), lambda: m.load("i64", version, _COUNTS))
    pairs = [
        (m.load("i64", gradient), m.word("references")),
        (m.load("i64", gradient, m.word("weak_references")), "0"),
        (m.load("i64", impl, _COUNTS), m.word("impl_counts")),
        (m.load("i64", impl, layout.autograd), "0"),  # it has no history, hooks or gradient of its own
        (m.load("i64", impl, layout.offset), "0"),
        (m.load("i64", storage, _COUNTS), m.word("storage_counts")),
        (m.load("i64", storage, layout.capacity), m.word("bytes")),
        (m.load("i64", storage, m.word("deleter_offset")), m.word("deleter")),
        (version_counts, m.word("version_counts")),
    ]
    differs = "0"
    for found, expected in pairs:
        difference = m.pure(f"xor i64 {found}, {expected}")
        differs = m.pure(f"or i64 {differs}, {difference}")
    with m.when(m.test("eq", differs, 0)):
        attributes = m.returned(m.c("PyObject_GenericGetDict", gradient, "null"))
        count = m.load("i64", attributes, SIZE)
        m.release(attributes)
        with m.when(m.test("eq", count, 0)):
            m.put(m.keep(gradient))
            m.go_to(m.word("if_done"))
            m.start(m.label())  # never reached


@instruction(gradient=OBJECT)
def clear_version(m: Emitter) -> None:
    """Completes `recycle`. An abandoned hit does not get here, since the old gradient may outlive it."""
    counter = m.load("ptr", m.load("ptr", m.obj("gradient"), m.layout.impl), m.layout.version)
    m.store("i32", 0, counter, m.layout.version_count)
