"""Writes one LLVM function as text. This is several times quicker than `llvmlite.ir`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import llvmlite.binding as llvm

from ....core.sizes import Operation, Size, Variable

Index = str | int  # an i64: an LLVM value, a constant, or a `Size` made of stand-ins
Typed = tuple[str, str]  # a type and a value
Body = Callable[[Index, list[str]], Sequence[str] | None]
UNLIKELY = ', !prof !{!"branch_weights", i32 1, i32 1000}'  # that a branch takes its first label
_MASKED_ACCESS_TAKES_ALIGNMENT = llvm.llvm_version_info[0] < 22


class Code(NamedTuple):
    """A function named `@NAME`, and the declarations that it needs."""

    text: str
    declarations: frozenset[str]


def _with_alignment(args: tuple[Typed, ...]) -> tuple[Typed, ...]:
    """Before LLVM 22, a masked load, store, gather or scatter has its alignment just before its mask."""
    mask = max(position for position, (kind, _value) in enumerate(args) if kind.endswith(" x i1>"))
    return *args[:mask], ("i32", "1"), *args[mask:]


class Function:
    def __init__(self, result: str, parameters: str) -> None:
        self._lines = [f"define {result} @NAME({parameters}) nounwind {{", "entry:"]
        self._declarations: set[str] = set()
        self._known: dict[str, str] = {}  # pure instructions whose result is in scope
        self._count = 0
        self.block = "entry"

    def finish(self) -> Code:
        return Code("\n".join([*self._lines, "}\n"]), frozenset(self._declarations))

    def label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def add(self, line: str) -> None:
        self._lines.append("  " + line)

    def do(self, instruction: str) -> str:
        """Add an instruction, and return the name of its result."""
        self._count += 1
        self._lines.append(f"  %v{self._count} = {instruction}")
        return f"%v{self._count}"

    def pure(self, instruction: str) -> str:
        """As `do`, but an equal instruction that is in scope is reused."""
        if instruction not in self._known:
            self._known[instruction] = self.do(instruction)
        return self._known[instruction]

    def stack(self, kind: str) -> str:
        self._count += 1
        self._lines.insert(2, f"  %v{self._count} = alloca {kind}, align 64")
        return f"%v{self._count}"

    def declare(self, line: str) -> None:
        self._declarations.add(line)

    def call(self, result: str, name: str, *args: Typed, pure: bool = False) -> str:
        if name.startswith("llvm.masked.") and _MASKED_ACCESS_TAKES_ALIGNMENT:
            args = _with_alignment(args)
        self.declare(f"declare {result} @{name}({', '.join(kind for kind, _ in args)}) nounwind")
        callee = f"@{name}"
        if not name.startswith("llvm."):
            # A direct call would need a linkage table, for which llvmlite's loader reserves no room.
            self.declare(f"@address.{name} = internal global ptr @{name}")
            callee = self.pure(f"load ptr, ptr @address.{name}")
        text = f"call {result} {callee}({', '.join(f'{kind} {value}' for kind, value in args)})"
        if result == "void":
            self.add(text)
            return ""
        return self.pure(text) if pure else self.do(text)

    # Integers and addresses

    def integer(self, index: Index) -> Index:
        """Compute it, if it is a `Size`. The result can go into an instruction."""
        if type(index) is not Size:
            return index
        terms: list[tuple[Index, Index]] = []
        for monomial, coefficient in index.terms.items():
            factors = [self._factor(factor) for factor in sorted(monomial, key=repr)]
            terms.append((self.product(factors), coefficient))
        return self.linear(terms)

    def _factor(self, factor: Variable | Operation) -> Index:
        if isinstance(factor, Variable):
            return factor.name
        if factor.op == "max":
            return self.larger(factor.left, factor.right)
        left, right = self.integer(factor.left), self.integer(factor.right)
        if isinstance(right, int) and right.bit_count() == 1:
            return self.pure(f"ashr i64 {left}, {right.bit_length() - 1}")
        # `sdiv` rounds towards zero. The divisor is a count, so it is positive.
        excess = self.pure(f"ashr i64 {self.pure(f'srem i64 {left}, {right}')}, 63")
        return self.linear([(excess, 1)], self.pure(f"sdiv i64 {left}, {right}"))

    def _times(self, index: Index, factor: Index) -> Index:
        if isinstance(index, int):
            if isinstance(factor, int):
                return index * factor
            index, factor = factor, index
        if factor == 0:
            return 0
        return index if factor == 1 else self.pure(f"mul i64 {index}, {factor}")

    def product(self, factors: Sequence[Index]) -> Index:
        total: Index = 1
        for factor in factors:
            total = self._times(total, self.integer(factor))
        return total

    def linear(self, terms: Sequence[tuple[Index, Index]], start: Index = 0) -> Index:
        """`start + sum(index * factor)`, which is never a `Size`."""
        fixed, total = 0, None
        for index, factor in [(start, 1), *terms]:
            term = self._times(self.integer(index), self.integer(factor))
            if isinstance(term, int):
                fixed += term
            else:
                total = term if total is None else self.pure(f"add i64 {total}, {term}")
        if total is None:
            return fixed
        return self.pure(f"add i64 {total}, {fixed}") if fixed else total

    def opaque(self, index: Index) -> Index:
        """The same number, but LLVM cannot tell, and so does not turn an offset into a moving pointer."""
        return index if isinstance(index, int) else self.pure(f'call i64 asm "", "=r,0"(i64 {index})')

    def at(self, pointer: str, offset: Index, kind: str = "i8") -> str:
        offset = self.integer(offset)
        return pointer if offset == 0 else self.pure(f"getelementptr {kind}, ptr {pointer}, i64 {offset}")

    def load(self, kind: str, pointer: str, offset: Index = 0) -> str:
        return self.do(f"load {kind}, ptr {self.at(pointer, offset)}")

    def store(self, kind: str, value: Index, pointer: str, offset: Index = 0) -> None:
        self.add(f"store {kind} {self.integer(value)}, ptr {self.at(pointer, offset)}")

    def test(self, how: str, a: Index, b: Index, kind: str = "i64") -> str:
        return self.pure(f"icmp {how} {kind} {self.integer(a)}, {self.integer(b)}")

    def select(self, condition: str, a: Index, b: Index, kind: str = "i64") -> str:
        return self.pure(f"select i1 {condition}, {kind} {self.integer(a)}, {kind} {self.integer(b)}")

    def smaller(self, a: Index, b: Index) -> Index:
        return self._extreme(min, self.integer(a), self.integer(b))

    def larger(self, a: Index, b: Index) -> Index:
        return self._extreme(max, self.integer(a), self.integer(b))

    def _extreme(self, pick: Callable[[int, int], int], a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return pick(a, b)
        return self.call("i64", f"llvm.s{pick.__name__}.i64", ("i64", str(a)), ("i64", str(b)), pure=True)

    # Control

    def start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.block = label

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        outer = dict(self._known)
        yield
        self._known = outer

    @contextlib.contextmanager
    def when(self, condition: str, rarely: bool = False) -> Iterator[None]:
        then, after = self.label(), self.label()
        self.add(f"br i1 {condition}, label %{then}, label %{after}{UNLIKELY if rarely else ''}")
        self.start(then)
        with self.scope():
            yield
        self.add(f"br label %{after}")
        self.start(after)

    def either(self, kind: str, usual: str, condition: str, otherwise: Callable[[], str]) -> str:
        """`usual`, unless the condition holds, which it rarely does."""
        return self.update_if(condition, lambda: [otherwise()], [(kind, usual)], rarely=True)[0]

    def update_if(
        self, condition: str, body: Callable[[], Sequence[str]], values: Sequence[Typed], rarely: bool = False
    ) -> list[str]:
        """What `body` returns if the condition holds, and otherwise `values`."""
        before = self.block
        with self.when(condition, rarely):
            results, inside = body(), self.block
        return [
            self.do(f"phi {kind} [{value}, %{before}], [{result}, %{inside}]")
            for (kind, value), result in zip(values, results, strict=True)
        ]

    def loop_if_any(
        self, start: Index, stop: Index, body: Body, carried: Sequence[Typed] = (), step: int = 1
    ) -> list[str]:
        """As `loop`, for a range that may be empty."""
        start, stop = self.integer(start), self.integer(stop)
        if isinstance(start, int) and isinstance(stop, int):
            return self.loop(start, stop, body, carried, step) if start < stop else [v for _, v in carried]
        return self.update_if(
            self.test("slt", start, stop), lambda: self.loop(start, stop, body, carried, step), carried
        )

    def loop(
        self, start: Index, stop: Index, body: Body, carried: Sequence[Typed] = (), step: int = 1
    ) -> list[str]:
        """Run `body(index, values)`, which returns the next values. The range must not be empty."""
        start, stop, stride = self.integer(start), self.integer(stop), self.integer(step)
        if type(start) is type(stop) is type(step) is int and stop - start <= step:
            return list(body(start, [value for _, value in carried]) or ())
        head, after, before = self.label(), self.label(), self.block
        self.add(f"br label %{head}")
        self.start(head)
        variables, first = [("i64", str(start)), *carried], len(self._lines)
        names = [self.do("phi") for _ in variables]
        slots = self._lines[first:]
        with self.scope():
            results = list(body(names[0], names[1:]) or ())
        following = self.do(f"add nsw i64 {names[0]}, {stride}")
        first = self._lines.index(slots[0], first)  # `stack` may have inserted lines above
        for i, ((kind, initial), result) in enumerate(zip(variables, [following, *results], strict=True)):
            self._lines[first + i] += f" {kind} [{initial}, %{before}], [{result}, %{self.block}]"
        self.add(f"br i1 {self.do(f'icmp slt i64 {following}, {stop}')}, label %{head}, label %{after}")
        self.start(after)
        return results

    def nest(
        self,
        sizes: Sequence[Index],
        body: Callable[[list[Index], list[str]], Sequence[str] | None],
        carried: Sequence[Typed] = (),
        starts: Sequence[Index] = (),
    ) -> list[str]:
        """Nested loops, the last size innermost. They count from `starts`, or else from 0."""

        def level(indices: list[Index], values: list[str]) -> Sequence[str] | None:
            if len(indices) == len(sizes):
                return body(indices, values)
            typed = [(kind, value) for (kind, _), value in zip(carried, values, strict=True)]
            start = starts[len(indices)] if starts else 0
            return self.loop(
                start, sizes[len(indices)], lambda index, inner: level([*indices, index], inner), typed
            )

        return list(level([], [value for _, value in carried]) or ())

    def unravel(self, flat: Index, sizes: Sequence[Index]) -> list[Index]:
        """The indices that a flat position stands for."""
        indices: list[Index] = []
        counts = [self.integer(size) for size in sizes]
        for dim, size in enumerate(counts):
            quotient = self.pure(f"udiv i64 {flat}, {self.product(counts[dim + 1 :])}")
            if size == 1:
                indices.append(0)
            else:
                indices.append(quotient if dim == 0 else self.pure(f"urem i64 {quotient}, {size}"))
        return indices
