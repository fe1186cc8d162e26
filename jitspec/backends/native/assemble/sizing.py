"""Assembles the instructions that give variables their values, and compute and check sizes.

Each size is computed once, as soon as its variables have values: in a *stage*. The first stage comes before
any effect, and another follows each step that defines variables from data. Stages are written out of line
at the end, so code anywhere later, be it in a loop or a handler, can ask for any size.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from ....core import sizes
from ....core.general import Field, SizeCheck
from ....core.ir import Value
from ....core.sizes import Condition, Operation, Size, Variable
from ....core.sizes.size import Factor, from_terms, terms_of
from ..machine import SCRATCH
from ..machine.fields import RELATIONS, register_of, slot_word

if TYPE_CHECKING:
    from .assembler import Assembler

Comparison = tuple[int, int, int]  # a record of `holds`


@dataclasses.dataclass
class _Stage:
    jump: int  # the position of the instruction that leads to it
    resume: int
    steps: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)  # the arguments of `emit`


class Sizing:
    """A *word* here is what an `INTEGER` field holds: a constant, or `slot_word(slot)`."""

    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self.variables: dict[Variable, int] = {}  # the word of each that is defined so far
        self._words: dict[Size, int] = {}
        self._results: dict[tuple[Any, ...], int] = {}  # the word that each step has filled
        self._objects: dict[Any, int] = {}  # the object word of each size, and of each tuple of them
        self._stages: list[_Stage] = []
        self._stage_of: dict[int, int] = {}  # by word. A stage that has not begun means: right here.
        self._checked: set[Comparison] = set()

    # Defining and checking

    def define(self, variable: Variable, slot: int) -> None:
        """A stage has to begin before any effect that follows."""
        self.variables[variable] = slot_word(slot)
        self._stage_of[slot_word(slot)] = len(self._stages)

    def check(
        self,
        check: SizeCheck,
        on_mismatch: Callable[[], None] = lambda: None,
        stacked: Collection[Value] = (),
        loaded: Mapping[Value, int] | None = None,
    ) -> None:
        """`on_mismatch` selects the handler for a wrong size. One that is too large goes to the current one.

        The tensors for `stacked` values have one more dimension in front. `loaded` ints are in slots already.
        """
        first_slots = dict(loaded or {})

        def slot_of(field: Field) -> int:
            value, skipped = field.value, int(field.value in stacked)
            if value not in first_slots:
                first_slots[value] = self._read(value, skipped)
            return first_slots[value] + 2 * (skipped + field.dim) + (field.kind == "stride")

        expected = list(check.expected)
        for variable, field in check.definitions:
            if variable in self.variables:
                expected.append((field, variable.size))
            else:
                self.define(variable, slot_of(field))
        comparisons = self._comparisons(check.conditions)
        comparisons += [(slot_word(slot_of(field)), RELATIONS["=="], self.word(n)) for field, n in expected]
        if comparisons:
            on_mismatch()
            self._assembler.emit("holds", comparisons)

    def _read(self, value: Value, more_dims: int) -> int:
        """Put an int, or a tensor's sizes and strides, in new slots. Returns the first."""
        assembler = self._assembler
        if value.spec is None:
            return assembler.unbox(value)
        rank = len(value.spec.shape) + more_dims
        first = assembler.slot(2 * rank)
        assembler.emit("measure", first, assembler.operand(value), assembler.address(torch.Tensor), rank)
        return first

    def _comparisons(self, conditions: Iterable[Condition]) -> list[Comparison]:
        """For those that are not checked yet."""
        found = []
        for size, relation, _ in conditions:
            left = from_terms({monomial: c for monomial, c in terms_of(size).items() if c > 0})
            comparison = self.word(left), RELATIONS[relation], self.word(left - size)
            if comparison not in self._checked:
                self._checked.add(comparison)
                found.append(comparison)
        return found

    # Stages

    def begin_stage(self) -> None:
        """What needs the latest variables is computed here, under the current handler and with the GIL."""
        jump = self._assembler.emit("jump", 0)
        self._stages.append(_Stage(jump, self._assembler.position))

    def finish(self, conditions: Iterable[Condition]) -> None:
        """Write the stages out. Each also checks those of `conditions` whose last variable it follows."""
        assembler = self._assembler
        for comparison in self._comparisons(conditions):
            left, _, right = comparison
            self._add(self._latest(left, right), "holds", [comparison])
        for stage in self._stages:
            assembler.point_here(stage.jump, "to")
            for step in stage.steps:
                assembler.emit(*step)
            assembler.emit("jump", stage.resume)

    def _latest(self, *words: int) -> int:
        return max([self._stage_of[word] for word in words if word < 0], default=0)

    def _add(self, stage: int, *step: Any) -> None:
        if stage < len(self._stages):
            self._stages[stage].steps.append(step)
        else:
            self._assembler.emit(*step)

    def _fill(self, stage: int, name: str, *operands: int) -> int:
        """The word of a slot that this instruction fills."""
        key = name, *operands
        if key not in self._results:
            slot = self._assembler.slot()
            self._add(stage, name, slot, *operands)
            self._results[key], self._stage_of[slot_word(slot)] = slot_word(slot), stage
        return self._results[key]

    # Sizes

    def word(self, size: int) -> int:
        if type(size) is not Size:
            return size if 0 <= size < sizes.INT64.stop else self._constant(size)
        if size not in self._words:
            self._words[size] = self._polynomial(size)
        return self._words[size]

    def slot(self, size: int) -> int:
        """The number of a slot that holds it."""
        word = self.word(size)
        return slot_word(word if word < 0 else self._constant(word))

    def _constant(self, number: int) -> int:
        if self._stages or self.variables:
            return self._add_product(0, number, 1, 1)
        slot = self._assembler.slot()  # an entry without variables has no stage to put it in
        self._assembler.emit("set", slot, number)
        return slot_word(slot)

    def _polynomial(self, size: Size) -> int:
        constant = size.terms.get((), 0)
        total = self.word(max(constant, 0))
        for monomial, coefficient in size.terms.items():
            if monomial:
                *others, last = map(self._factor, monomial)
                left = others.pop() if others else 1
                for factor in others:
                    left = self._add_product(0, 1, left, factor)
                total = self._add_product(total, coefficient, left, last)
        return self._add_product(total, constant, 1, 1) if constant < 0 else total

    def _factor(self, factor: Factor) -> int:
        if not isinstance(factor, Operation):
            return self.variables[factor]
        left, right = self.word(factor.left), self.word(factor.right)
        return self._fill(
            self._latest(left, right), "divide" if factor.op == "//" else "largest", left, right
        )

    def _add_product(self, start: int, factor: int, left: int, right: int) -> int:
        if (start, factor, left) == (0, 1, 1) and right < 0:
            return right
        stage = self._latest(start, left, right)
        if factor not in sizes.INT64:  # this fails as an overflow would
            return self._fill(stage, "divide", right, 0)
        return self._fill(stage, "add_product", start, factor, left, right)

    def reserve(self, nbytes: int, unused: int = SCRATCH, unused_bytes: int = 0) -> int:
        """A slot with the address of this much scratch memory: that in the slot `unused`, if it is enough."""
        word, room, slot = self.word(nbytes), self.word(unused_bytes), self._assembler.slot()
        self._add(self._latest(word, room), "reserve", slot, word, unused, room)
        return slot

    # Python objects

    def boxed(self, size: int) -> int:
        """The object word of a Python int."""
        if type(size) is not Size:
            return self._assembler.address(size)
        word = self.word(size)
        return self._object(size, self._latest(word), "box", word)

    def packed(self, shape: tuple[int, ...]) -> int:
        """The object word of a tuple of ints."""
        stage = self._latest(*map(self.word, sizes.sizes_in(shape)))
        return self._object(shape, stage, "pack", list(map(self.boxed, shape)))

    def _object(self, key: Any, stage: int, name: str, operand: Any) -> int:
        if key not in self._objects:
            self._objects[key] = self._assembler.register()
            self._add(stage, name, register_of(self._objects[key]), operand)
        return self._objects[key]
