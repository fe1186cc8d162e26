"""The instruction that skips a run of guards while nothing that they read has changed."""

from __future__ import annotations

from collections.abc import Callable

from ..codegen.text import Index
from .core import Emitter
from .fields import CACHE, NUMBER, OBJECT, POSITION, REGISTER, Array, instruction

# State that has changed this many times in a row is looked at again only on one call in `_PAUSE`.
_PATIENCE, _PAUSE = 4, 32
WORD_GROUP = 4  # words are compared so many to a trip, so their count is a multiple of it
_OUTSIDE, _INSIDE = 0, 1  # values of `m.in_guards`, to which `ask` adds a further bit


@instruction(
    start=POSITION,
    is_valid=CACHE,
    changes=CACHE,
    last_words=Array(address=CACHE, last_word=CACHE),
    inputs=Array(input=OBJECT, last_input=CACHE),
    outputs=Array(output=REGISTER, last_output=CACHE),
    words=Array(owner=OBJECT, through=NUMBER, byte_offset=NUMBER),
)
def snapshot(m: Emitter) -> None:
    """Stands for the guards from `start` up to here, whose outcome follows from `inputs` and `words`.

    A word lies in its owner or, if `through` is not 0, in the struct that the owner points to there. While
    all are as when the guards last passed, this only fills the registers that they would. Otherwise it jumps
    to the guards, and notes the words when they lead back here.
    """
    in_guards = m.load("i64", m.in_guards)
    with m.when(m.test("eq", in_guards, _OUTSIDE)):
        _recall(m)
    with m.when(m.test("ne", in_guards, _OUTSIDE), rarely=True):
        m.store("i64", _OUTSIDE, m.in_guards)
        changes = m.word("changes")
        m.store("i64", m.linear([(changes, 1)], 1), m.place("changes"))
        is_turn = m.test("eq", m.pure(f"and i64 {changes}, {_PAUSE - 1}"), 0)
        is_due = m.pure(f"or i1 {is_turn}, {m.test('ult', changes, _PATIENCE)}")
        # If Python has run, the guards may have passed on a state that is gone.
        with m.when(m.pure(f"and i1 {is_due}, {m.test('eq', in_guards, _INSIDE)}")):
            _remember(m)


def _recall(m: Emitter) -> None:
    changed = m.label()

    def require(condition: str) -> None:
        m.check(condition, changed)

    def compare_group(first: Index, carried: list[str]) -> None:
        for index in (m.linear([(first, 1)], lane) for lane in range(WORD_GROUP)):
            require(m.test("eq", m.load("i64", m.pointer("address", index)), m.word("last_word", index)))

    def fill(index: Index) -> None:
        m.store("ptr", m.keep(m.pointer("last_output", index)), m.register(m.word("output", index)))

    with m.when(m.test("eq", m.word("is_valid"), 0), rarely=True):
        m.add(f"br label %{changed}")
        m.start(changed)
        m.store("i64", _INSIDE, m.in_guards)
        m.go_to(m.word("start"))
        m.start(m.label())  # never reached
    m.each(m.length("inputs"), lambda i: require(m.same(m.obj("input", i), m.pointer("last_input", i))))
    # In order, since the words before each show that the object which it lies in is still alive.
    m.loop_if_any(0, m.length("last_words"), compare_group, step=WORD_GROUP)
    m.each(m.length("outputs"), fill)


def _remember(m: Emitter) -> None:
    """The snapshot counts once it has come out the same twice, so that no dict changed under the guards."""
    m.store("i64", 1, m.place("is_valid"))

    def note(field: str, index: Index, kind: str, value: str) -> None:
        with m.when(m.test("ne", m.word(field, index, kind), value, kind)):
            m.store(kind, value, m.place(field, index))
            m.store("i64", 0, m.place("is_valid"))

    def note_word(index: Index) -> None:
        owner, through = m.obj("owner", index), m.word("through", index)
        base = m.select(m.test("eq", through, 0), owner, m.load("ptr", owner, through), "ptr")
        address = m.at(base, m.word("byte_offset", index))
        note("address", index, "ptr", address)
        note("last_word", index, "i64", m.load("i64", address))

    def note_objects(array: str, field: str, read: Callable[[Index], str]) -> None:
        m.each(m.length(array), lambda i: note(field, i, "ptr", read(i)))

    note_objects("inputs", "last_input", lambda i: m.obj("input", i))
    note_objects("outputs", "last_output", lambda i: m.load("ptr", m.register(m.word("output", i))))
    m.each(m.length("words"), note_word)
    with m.when(m.flag("is_valid")):
        m.store("i64", 0, m.place("changes"))
