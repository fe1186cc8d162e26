"""Memory that tensors share with NumPy arrays, which no pass knows of.

Where that could change a result, the graph becomes `verbatim` and is replayed as it was recorded.
"""

from __future__ import annotations

from ..core import tensor_spec
from ..core.ir import Mode, Node, Value
from ..runtime import arrays as runtime
from .state import State


def settle(state: State) -> None:
    """Once the call has ended."""
    operators = state.operators
    for write, memory in state.arrays.shared_writes.items():
        shared = {*memory.tensors, *((*operators.inputs, *operators.borrowed) if memory.is_outside else ())}
        operators.verbatim |= _lies_between_uses(write, shared, operators.nodes)
    if operators.borrowed and _check_loans(state):
        operators.borrowed.clear()


def _lies_between_uses(write: Node, tensors: set[Value], nodes: list[Node]) -> bool:
    uses = [any(value.base in tensors for value in (*node.inputs, *node.outputs)) for node in nodes]
    position = nodes.index(write)
    return any(uses[:position]) and any(uses[position:])


def _check_loans(state: State) -> bool:
    """Have each hit check that it writes no tensor that lies in a borrowed array. False if it does now."""
    operators, arrays = state.operators, state.arrays
    written = {value.base for node in operators.nodes for value in node.writes}
    if not written.isdisjoint(operators.borrowed) or not arrays.sharing.issuperset(operators.borrowed):
        return False
    inputs = tuple(value for value in operators.inputs if value in written)
    if not inputs:
        return True
    if any(map(state.sizes.is_general, inputs)):
        return False
    specs, alive = [value.tensor for value in inputs], operators.tensors()
    lengths = tuple(tensor_spec.extent(spec.shape, spec.strides) * spec.dtype.itemsize for spec in specs)
    tensors = tuple(alive[value] for value in inputs)
    if any(runtime.meets(loan.bounds, tensors, lengths) for loan in arrays.loans):
        return False
    for loan in arrays.loans:
        args = loan.tensor, inputs, lengths
        check = Node(runtime.expect_apart, args, mode=Mode.current(), place=loan.node.place, may_fail=True)
        operators.nodes.insert(operators.nodes.index(loan.node) + 1, check)
        state.sizes.covered.add(check)
    return True
