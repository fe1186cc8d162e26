"""What jitspec assumes of CPython's layouts and torch's private names, and what it does without them."""

import ctypes
import dis
import inspect
import signal
import subprocess
import sys
import types

import pytest
import torch
from checks import counted
from torch import ones

import jitspec
from jitspec.host import bytecode, cpython, frames, torch_autograd, torch_layout, torch_private, trace_hooks
from jitspec.host.cpython import word_at

aten = torch.ops.aten

# CPython


def test_this_python_and_torch_are_supported():
    assert cpython.SUPPORTED and not torch_private.ABSENT


def test_object_layouts():
    first, number = object(), 1.5
    as_tuple, as_list, as_dict = (first, 2), [first, 2], {1: 1, 2: 2}
    assert word_at(id(first) + cpython.TYPE) == id(object)
    assert [word_at(id(obj) + cpython.SIZE) for obj in (as_tuple, as_list, as_dict)] == [2, 2, 2]
    assert word_at(id(as_tuple) + cpython.TUPLE_ITEMS) == id(first)
    assert word_at(word_at(id(as_list) + cpython.LIST_ITEMS)) == id(first)
    assert ctypes.c_double.from_address(id(number) + cpython.FLOAT_VALUE).value == number


def test_field_offsets():
    class Slotted:
        __slots__ = ("first", "second")

    def function(a=1, *, b=2):
        return Slotted

    slotted = Slotted()
    slotted.second = function
    fields = {
        function: "__globals__ __code__ __defaults__ __kwdefaults__ __closure__",
        types.MethodType(function, slotted): "__func__ __self__",
        slotted: "second",
    }
    for obj, names in [*fields.items(), (function.__closure__[0], "cell_contents")]:
        for name in names.split():
            assert word_at(id(obj) + cpython.field_offset(type(obj), name)) == id(getattr(obj, name))


@pytest.mark.skipif(cpython.DICT_VERSION is None, reason="dict versions are not used on this Python")
def test_every_write_of_an_attribute_renews_the_dict_version():
    class Plain:
        pass

    obj, versions = Plain(), set()
    namespace = vars(obj)
    for number in range(500):  # often enough for the interpreter to specialise the store
        obj.number = number
        versions.add(word_at(id(namespace) + cpython.DICT_VERSION))
    assert len(versions) == 500


def test_editing_a_base_changes_the_class_version():
    class Base:
        name = 1

    class Child(Base):
        pass

    assert Child.name and (before := cpython.class_version(Child).value)
    Base.name = 2
    assert cpython.class_version(Child).value != before


def test_python_classes_are_told_from_those_written_in_c():
    assert all(map(cpython.is_python_class, [torch.nn.Module, inspect.Signature]))
    assert not any(map(cpython.is_python_class, [dict, types.SimpleNamespace, torch_private.TensorBase]))


def test_c_entry_and_signal_handler():
    address, module = cpython.c_entry(sys.getrecursionlimit)
    call = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)(address)
    assert call(module, None) == sys.getrecursionlimit() and cpython.c_entry(len) is None
    previous = signal.signal(signal.SIGINT, handler := lambda *_: None)
    try:
        assert cpython.signal_handler(int(signal.SIGINT)) is handler
    finally:
        signal.signal(signal.SIGINT, previous)


def test_thread_state():
    thread, seen, previous = trace_hooks.ThreadState(), [], sys.getprofile()
    assert (lambda: thread.calls_left.value)() == thread.calls_left.value - 1 < sys.getrecursionlimit()
    assert thread.call_untraced(lambda: thread.suspended.value) == 1
    sys.setprofile(lambda *_: seen.append(thread.suspended.value))
    sys.setprofile(previous)
    assert set(seen) == {1} and thread.suspended.value == 0


def test_the_arguments_of_a_frame():
    def function(a, b, *rest, keyword=0):
        frame = sys._getframe()
        return frames.slots_of(frame).arguments(frame.f_code), lambda: b

    assert function(1, 2, 3, 4)[0] == [1, 2, 3, 4]


def test_operands_are_read_from_the_value_stack():
    def function(a, b):
        try:
            return [a - item for item in (b, b)]
        finally:
            a.bit_length()

    seen, previous = [], sys.gettrace()

    def hook(frame, event, arg):
        if event == "call":
            frame.f_trace = hook
            trace_hooks.opcode_events.start(frame)
        elif event == "return":
            trace_hooks.opcode_events.stop(frame)
        step = bytecode.decode(frame.f_code).get(frame.f_lasti)
        if event == "opcode" and step and step.action == "binary":
            slots = frames.slots_of(frame)
            seen.append((slots.function.__code__ is frame.f_code, slots[step.top - 2], slots[step.top - 1]))
        return hook

    sys.settrace(hook)
    function(7, 3)
    sys.settrace(previous)
    assert seen == [(True, 7, 3)] * 2


@pytest.mark.parametrize("module", [inspect, dis, torch.nn.modules.module, torch.nn.functional])
def test_stack_depths_stay_within_the_frame(module):
    pending = [compile(inspect.getsource(module), module.__name__, "exec")]
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        first = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
        assert all(first <= step.top <= first + code.co_stacksize for step in bytecode.decode(code).values())


@pytest.mark.parametrize("module", [inspect, torch.nn.functional])
def test_names_and_symbols_are_decoded_as_by_dis(module):
    for function in filter(inspect.isfunction, vars(module).values()):
        decoded, start = bytecode.decode(function.__code__), None
        for instruction in dis.get_instructions(function):
            start = instruction.offset if start is None else start
            if instruction.opname == "EXTENDED_ARG":
                continue
            found, start = decoded.get(start), None
            if found is None or found.action == "unknown":
                continue
            if instruction.opcode in dis.hasname or instruction.opname == "COMPARE_OP":
                assert found.argument == instruction.argval
            elif instruction.opname == "BINARY_OP" and found.action != "load_item":
                assert found.argument == instruction.argrepr


# Torch


def test_allocation_and_views():
    x = torch_private.empty_strided((2, 3), (1, 2), torch.int16)
    view = torch_private.reinterpret(x, (2,), (2,), 1)
    assert (x.shape, x.stride(), x.dtype) == ((2, 3), (1, 2), torch.int16)
    assert (view.stride(), view.storage_offset()) == ((2,), 1)
    assert (
        torch_private.storage_id(view) == torch_private.storage_id(x) != torch_private.storage_id(x.clone())
    )
    assert torch_private.is_wrapper(torch._efficientzerotensor(2)) and not torch_private.is_wrapper(x)


def test_tensor_layout():
    layout, x = torch_layout.layout(), torch.zeros(50, dtype=torch.float64)[4:].view(2, 23).t()
    impl = word_at(id(x) + layout.impl)
    storage, sizes = word_at(impl + layout.storage), impl + layout.rank + 8
    assert [word_at(sizes + 8 * i) for i in (-1, 0, 1, 5, 6)] == [2, 23, 2, 1, 23]
    assert word_at(impl + layout.offset) == 4
    assert word_at(impl + layout.keys) & layout.key_mask == layout.cpu_keys
    assert ctypes.c_uint16.from_address(impl + layout.dtype).value == torch_layout.dtype_code(torch.float64)
    assert (word_at(storage + layout.data), word_at(storage + layout.capacity)) == (x.data_ptr() - 32, 400)
    assert layout.requires_grad and layout.parallel_for


def test_version_counters():
    x = ones(2)
    torch_private.increment_version(x)
    assert torch_private.version(x) == 1
    torch_private.set_version(x, 5)
    assert x._version == 5
    with torch.inference_mode():
        assert torch_private.version(ones(2)) is None


def test_signatures():
    add, linear = torch_private.signature(aten.add_.Tensor), torch_private.signature(aten.linear.default)
    assert (add.name, add.written, add.is_aten, add.is_composite) == ("add_", (0,), True, False)
    assert linear.is_composite and torch_private.signature(aten.t.default).is_view
    assert "nondeterministic_seeded" in torch_private.signature(aten.rand.default).tags
    assert torch_private.bind(aten.add.Tensor, (1, 2), {}) == {"self": 1, "other": 2, "alpha": 1}
    assert torch_private.overload_name(aten.add.Tensor) == "Tensor"
    assert torch_private.namespace_of(aten.add) == torch_private.namespace_of(aten.add.Tensor) == "aten"
    assert torch_private.direct(aten.neg.default)(ones(())) == -1


def test_functions_are_classified():
    assert all(
        map(torch_private.is_operator_binding, [torch.add, torch.nn.functional.linear, torch.linalg.norm])
    )
    assert not torch_private.is_operator_binding(torch.set_num_threads)
    assert dict in torch_private.PYTREE_NODES


def test_a_dispatch_mode_sees_the_parts_of_a_composite():
    seen = []

    class Mode(torch_private.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    torch_private.run_parts(Mode(), aten.linear.default, (ones(1, 2), ones(3, 2)), {})
    assert seen == [aten.t.default, aten.mm.default] and torch_private.dispatch_depth() == 0


def test_modes_are_detected():
    assert torch_private.foreign_mode() is None and not torch_private.any_autocast()
    modes = {
        "saved-tensor": torch.autograd.graph.save_on_cpu(),
        "forward-mode": torch.autograd.forward_ad.dual_level(),
        "default device": torch.device("meta"),
    }
    for name, mode in modes.items():
        with mode:
            assert name in torch_private.foreign_mode()
    with torch.device("cpu"), torch.autocast("cpu"):
        assert torch_private.defaults_to_cpu() and torch_private.any_autocast()
        with torch_private.outside_transforms():
            assert not torch_private.any_function_mode() and not torch.is_autocast_enabled("cpu")
    namespace, key = torch_private.PROFILER_FLAG
    with torch.profiler.profile():
        assert namespace[key]


def test_a_backward_pass_says_whether_it_keeps_the_graph():
    seen = []

    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: seen.append(torch_autograd.keeps_graph()) or gradient)

    y = torch_autograd.direct_apply(Probe)(ones((), requires_grad=True))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [True, False]


# Without them


def test_an_unknown_tensor_layout_replays(monkeypatch):
    monkeypatch.setattr(torch_layout, "dtype_code", None)
    fast = jitspec.jit(torch.neg, warmup=0)
    fast(ones(()))
    assert counted(fast, ones(()), expect="hit") == -1


def test_a_torch_that_lacks_private_names_runs_eagerly():
    program = """if True:
        import torch
        del torch._C._dynamo.guards._empty_strided_cpu, torch._C._is_tracing, torch._C._InferenceMode
        import jitspec
        fast = jitspec.jit(lambda x: -x)
        assert [fast(torch.ones(())) for _ in range(4)] == [-1] * 4
        print(jitspec.stats(fast).fallbacks, jitspec.explain(fast))
    """
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert output.stdout.startswith("4") and "_empty_strided_cpu" in output.stdout, output.stderr
