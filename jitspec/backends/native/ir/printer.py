"""Prints statements as loops over flat buffers.

    for i < 2, j < 8:   # aten.add, aten.tanh (cell.py:14)
      v1[8*i + j] = tanh(x[8*i + j] + bias[j])

A buffer is named after the value of the graph that it holds, or else numbered t0, t1 and so on. In a whole
program, each quotient or maximum of sizes is declared once, as s0, s1 and so on.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence

import torch

from ....core import ir
from ....core.sizes import Operation, Size, Variable, same
from ....core.tensor_spec import dtype_name
from .convolve import Axis, Convolve
from .expressions import COUNTING, Expr, in_order
from .statements import Attend, Contract, Count, Fourier, Loop, Lowered, Map, Routine, Segment, Statement
from .views import Buffer, InBuffer, InConstant, InFloat, InSequence, InTensor, InWindow, View

MAX_INLINE = 60  # characters. A longer subexpression gets a line of its own.
MAX_SHOWN = 8  # elements of a constant
_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "shl": "<<", "shr": ">>"},
    **{"and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}

Printable = Expr | View | Statement | Segment | Lowered


def show(item: Printable) -> str:
    if isinstance(item, Lowered):
        return Printer(item).program()
    printer = Printer()
    if isinstance(item, View):
        return " ".join(filter(None, [printer.element(item), printer.ranges(item.shape)]))
    if isinstance(item, Expr):
        lines, (result,) = printer.expressions([item])
        return "\n".join([*lines, result])
    return "\n".join(printer.segment(item) if isinstance(item, Segment) else printer.statement(item))


def origins(nodes: Sequence[ir.Node]) -> str:
    """The operators that a statement stands for, and the user's lines."""
    names = dict.fromkeys(node.name.removesuffix(".default") for node in nodes)
    places = dict.fromkeys(str(node.place) for node in nodes if node.place)
    return ", ".join(names) + (f" ({', '.join(places)})" if places else "")


class Printer:
    """A buffer keeps its name for as long as the printer lives, so that stages can be compared."""

    def __init__(self, lowered: Lowered | None = None) -> None:
        self._lowered = lowered
        self._values = ir.Names([*lowered.graph.inputs, *lowered.graph.outputs] if lowered else [])
        self._names: dict[Buffer, str] = {}
        self._numbers = itertools.count()
        self._mentioned: dict[Buffer, None] = {}
        self._operations: dict[Operation, tuple[Variable, Operation]] = {}  # its name, and its definition
        if lowered:
            graph = lowered.graph
            for value in [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]:
                self._values.operand(value)  # numbers them as the printed graph does
            self._names = {buffer: self._values.operand(value) for value, buffer in lowered.buffers.items()}

    def program(self) -> str:
        """The program as it is now: its buffers, its segments, and what an abandoned hit restores."""
        assert self._lowered is not None
        self._mentioned = {}
        lines: list[str] = []
        for segment in self._lowered.segments:
            lines += self.segment(segment)
        for backup in self._lowered.backups.values():
            if backup.restore:
                lines += ["if the hit is abandoned:", *self._block(backup.restore)]
        declarations = [f"buffer {self._declaration(buffer)}" for buffer in self._mentioned.copy()]
        sizes = [f"size {name} = {definition}" for name, definition in self._operations.values()]
        return "\n".join([*sizes, *declarations, *lines])

    # Sizes

    def _short(self, size: int) -> int:
        """The size with a variable in place of each operation, if there is a program to declare those in."""
        if type(size) is not Size or self._lowered is None:
            return size
        return Size({tuple(map(self._named, monomial)): count for monomial, count in size.terms.items()})

    def _named(self, factor: Variable | Operation) -> Variable:
        if isinstance(factor, Variable):
            return factor
        if factor not in self._operations:
            definition = Operation(factor.op, self._short(factor.left), self._short(factor.right))
            self._operations[factor] = Variable(f"s{len(self._operations)}", factor.hint), definition
        return self._operations[factor][0]

    def ranges(self, shape: Sequence[int]) -> str:
        pairs = zip(_index_names(shape), shape, strict=True)
        ranges = [f"{index} < {self._short(size)}" for index, size in pairs if index]
        return f"for {', '.join(ranges)}" if ranges else ""

    # Buffers

    def name(self, buffer: Buffer) -> str:
        if isinstance(buffer.home, InBuffer):
            self.name(buffer.home.parent)
        self._mentioned[buffer] = None
        if buffer not in self._names:
            self._names[buffer] = f"t{next(self._numbers)}"
        return self._names[buffer]

    def _declaration(self, buffer: Buffer) -> str:
        kind = f"{dtype_name(buffer.dtype)}[{self._short(buffer.size)}]"
        return f"{self.name(buffer)}: {kind}, {self._home(buffer)}"

    def _home(self, buffer: Buffer) -> str:
        match buffer.home:
            case InTensor(value):
                return f"the tensor {self._values.operand(value)}"
            case InFloat(value):
                return f"the float {self._values.operand(value)}"
            case InConstant(tensor):
                return f"the constant {tensor.tolist()}" if tensor.numel() <= MAX_SHOWN else "a constant"
            case InBuffer(parent, offset):
                return f"in {self.name(parent)} at {self._short(offset)}"
            case InSequence(row, _, reverse):
                return f"the current row of {self._values.operand(row)}" + (", last first" if reverse else "")
            case InWindow():
                return "a window"
        return "scratch"

    def element(self, view: View, extra: Sequence[str] = ()) -> str:
        """As in `x[8*i + j + 16]`. `extra` is added to the position."""
        moves = zip(_index_names(view.shape), map(self._short, view.strides), strict=True)
        terms = [_scaled(index, stride) for index, stride in moves if index and not same(stride, 0)]
        if not same(view.offset, 0):
            terms.append(str(self._short(view.offset)))
        position = " + ".join([*terms, *extra]).replace("+ -", "- ") or "0"
        return f"({position})" if view.buffer is COUNTING else f"{self.name(view.buffer)}[{position}]"

    # Expressions

    def expressions(self, roots: list[Expr]) -> tuple[list[str], list[str]]:
        """Lines that name the shared and the long subexpressions, and the text of each root."""
        order = in_order(roots)
        uses = collections.Counter([*roots, *(arg for expr in order for arg in expr.args)])
        lines: list[str] = []
        texts: dict[Expr, str] = {}
        bare: dict[Expr, str] = {}  # without the parentheses that it needs as an infix operand
        for expr in order:
            if expr.op in _INFIX:
                bare[expr] = f" {_INFIX[expr.op]} ".join(texts[arg] for arg in expr.args)
                texts[expr] = f"({bare[expr]})"
            else:
                texts[expr] = bare[expr] = self._operation(expr, [bare[arg] for arg in expr.args])
            is_long = len(bare[expr]) > MAX_INLINE and expr not in roots
            if expr.args and (uses[expr] > 1 or is_long):
                name = f"e{len(lines)}"
                lines.append(f"{name} = {bare[expr]}")
                texts[expr] = bare[expr] = name
        return lines, [bare[root] for root in roots]

    def _operation(self, expr: Expr, args: list[str]) -> str:
        if expr.op == "load":
            return self.element(expr.view, args)
        if expr.op == "constant":
            is_single = expr.dtype is torch.float32
            return f"{expr.detail:.8g}" if is_single else str(expr.detail)
        if expr.op == "total":
            return "total" if expr.detail is None else f"total[{expr.detail}]"
        name = expr.op
        if isinstance(expr.detail, str):
            name = expr.detail
        elif isinstance(expr.detail, torch.dtype):
            name = f"round_to_{dtype_name(expr.detail)}"
        elif expr.op in ("convert", "bitcast"):
            name = f"{expr.op}_to_{dtype_name(expr.dtype)}"
        return f"{name}({', '.join(args)})"

    # Statements

    def segment(self, segment: Segment) -> Iterator[str]:
        for node in segment.calls:
            operands = [self._values.operand(arg) for arg in node.args]
            operands += [f"{key}={self._values.operand(arg)}" for key, arg in node.kwargs.items()]
            results = ", ".join(map(self._values.operand, node.outputs))
            call = f"call {node.name}({', '.join(operands)})"
            yield _commented(f"{results} = {call}" if results else call, str(node.place or ""))
        for statement in segment.statements:
            yield from self.statement(statement)

    def statement(self, statement: Statement) -> list[str]:
        if isinstance(statement, Loop):
            head, body = self._loop(statement)
        elif isinstance(statement, Attend):
            head, body = self._attend(statement)
        elif isinstance(statement, Fourier):
            head, body = self.ranges(statement.out.shape), [f"  {self._fourier(statement)}"]
        elif isinstance(statement, Routine):
            head, body = self.ranges(statement.batch) or "once", [self._routine(statement)]
        else:
            head = self.ranges(statement.out.shape) or "once"
            if isinstance(statement, Convolve):
                lines = self._convolve(statement)
            else:
                lines = self._map(statement) if isinstance(statement, Map) else self._contract(statement)
            body = [f"  {line}" for line in lines]
        return [_commented(f"{head}:", origins(statement.origin)), *body]

    def _block(self, statements: list[Statement]) -> list[str]:
        return [f"  {line}" for statement in statements for line in self.statement(statement)]

    def _map(self, statement: Map) -> list[str]:
        roots = [statement.expr] if statement.at is None else [statement.expr, statement.at]
        lines, texts = self.expressions(roots + [other for _, other in statement.others])
        value, *offset = texts[: len(roots)]
        others = zip(statement.others, texts[len(roots) :], strict=True)
        lines += [f"{self.element(view)} = {text}, all at once with" for (view, _), text in others]
        if statement.required:
            return [*lines, f"require {value}"]
        if statement.along is not None:
            index = _index_names(statement.out.shape)[statement.along] or "nothing"
            value = f"running {statement.reduce} along {index} of {value}"
        elif statement.reduce:
            value = f"{statement.reduce} over {_folded(statement.out)} of {value}"
        return [*lines, f"{self.element(statement.out, offset)} = {value}"]

    def _contract(self, statement: Contract) -> list[str]:
        out, tiling = statement.out, statement.tiling
        value = f"sum over {_folded(out)} of {self.element(statement.a)} * {self.element(statement.b)}"
        if statement.init:
            value = f"{self.element(statement.init)} + {value}"
        lines = self._with_epilogue(out, value, statement.epilogue)
        if tiling:
            vector = _index_names(out.shape)[tiling.vector]
            lines.append(f"in tiles of {list(tiling.counts)}, with {tiling.lanes} lanes along {vector}")
        return lines

    def _attend(self, statement: Attend) -> tuple[str, list[str]]:
        head = "attend causally" if statement.is_causal else "attend"
        head += "" if statement.scale is None else f" with scale {statement.scale:.8g}"
        return head, [
            f"  {verb} {name}: {self.element(view)} {self.ranges(view.shape)}".rstrip()
            for verb, views in (("read", statement.reading), ("write", statement.writing))
            for name, view in views.items()
        ]

    def _fourier(self, statement: Fourier) -> str:
        result, source = (", ".join(map(self.element, z)) for z in (statement.result, statement.source))
        name = "i" * statement.inverse + "r" * statement.is_real + "fft"
        return f"{result} = {statement.scale:.8g} * {name}({source})"

    def _routine(self, statement: Routine) -> str:
        def item(view: View) -> str:
            rank = statement.batch_rank
            start = self.element(view._replace(shape=view.shape[:rank], strides=view.strides[:rank]))
            shape, strides = (list(map(self._short, part[rank:])) for part in (view.shape, view.strides))
            return f"{shape} by {strides} from {start}"

        outs, ins = (", ".join(map(item, views)) for views in (statement.outs, statement.ins))
        return f"  {outs} = {statement.algorithm} of {ins}"

    def _convolve(self, statement: Convolve) -> list[str]:
        x, filters = (
            view and f"({self.element(view)} {self.ranges(view.shape)})"
            for view in (statement.x, statement.filters)
        )
        parts = zip(Axis._fields, zip(*statement.axes, strict=True), strict=True)
        value = f"convolution of {x} with {filters}" if filters else f"maximum over windows of {x}"
        lines = self._with_epilogue(statement.out, value, statement.epilogue)
        pool = f", pooling {statement.pool}" if statement.pool != (1, 1) else ""
        return [*lines, f"with {', '.join(f'{name} {pair}' for name, pair in parts)}{pool}"]

    def _with_epilogue(self, out: View, value: str, epilogue: Expr | None) -> list[str]:
        if epilogue is None:
            return [f"{self.element(out)} = {value}"]
        named, (result,) = self.expressions([epilogue])
        return [f"total = {value}", *named, f"{self.element(out)} = {result}"]

    def _loop(self, loop: Loop) -> tuple[str, list[str]]:
        if isinstance(loop.count, Count):
            operator = "%" if loop.count.remainder else "//"
            count = f"{self._values.operand(loop.count.length)} {operator} {loop.count.divisor}"
        else:
            count = str(self._short(loop.count))
        moves = []
        for window in loop.windows:
            move = f"  {self.name(window.buffer)} moves by {self._short(window.step)}"
            if isinstance(window.buffer.home, InWindow):
                move += f" from {self.name(window.start.buffer)}[{self._short(window.start.offset)}]"
            moves.append(move)
        return f"repeat {count} times", [*moves, *self._block(loop.body)]


def _index_names(shape: Sequence[int]) -> list[str]:
    """A name for each dimension. One of size one needs none."""
    names = itertools.chain("ijklmnpq", (f"i{number}" for number in itertools.count(8)))
    return ["" if same(size, 1) else next(names) for size in shape]


def _scaled(index: str, stride: int) -> str:
    if same(stride, 1):
        return index
    return f"({stride})*{index}" if " " in str(stride) else f"{stride}*{index}"


def _folded(out: View) -> str:
    pairs = zip(_index_names(out.shape), out.strides, strict=True)
    return ", ".join(index for index, stride in pairs if index and same(stride, 0)) or "nothing"


def _commented(line: str, comment: str) -> str:
    return f"{line}   # {comment}" if comment else line
