"""The physical limit of a workload: its arithmetic at the peak rate, or its bytes at the peak bandwidth."""

import ctypes
import functools
import math
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from bench.case import Case, leaves
from bench.report import cell
from bench.timing import seconds_per_call

TRIALS = 7
# Enough independent sums to hide the latency of a multiply-add. Each fits one register, or they would spill.
SUMS = 12
VECTOR_BYTES = {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 16)
STEP_BYTES = VECTOR_BYTES * SUMS
FLOPS_PER_STEP = 2 * STEP_BYTES // 4
VECTOR = f"<{VECTOR_BYTES // 4} x float>"


def probe_source(name, update):
    """LLVM IR that updates each of the sums `steps` times over, with an offset that wraps at `size` bytes."""
    sums = range(SUMS)
    return "\n".join([
        f"define void @{name}(ptr %data, i64 %size, i64 %steps) {{",
        "entry:",
        *(f"%at{i} = getelementptr {VECTOR}, ptr %data, i64 {i}" for i in sums),
        *(f"%first{i} = load {VECTOR}, ptr %at{i}, align 4" for i in sums),
        "br label %loop",
        "loop:",
        "%left = phi i64 [%steps, %entry], [%fewer, %loop]",
        "%offset = phi i64 [0, %entry], [%wrapped, %loop]",
        *(f"%sum{i} = phi {VECTOR} [%first{i}, %entry], [%next{i}, %loop]" for i in sums),
        *(update.format(i=i, vector=VECTOR) for i in sums),
        f"%further = add i64 %offset, {STEP_BYTES}",
        "%at_end = icmp eq i64 %further, %size",
        "%wrapped = select i1 %at_end, i64 0, i64 %further",
        "%fewer = sub i64 %left, 1",
        "%done = icmp eq i64 %fewer, 0",
        "br i1 %done, label %end, label %loop",
        "end:",
        *(f"store {VECTOR} %next{i}, ptr %at{i}, align 4" for i in sums),
        "ret void }",
    ])  # fmt: skip


UPDATES = {
    "multiply": """%square{i} = fmul contract {vector} %sum{i}, %sum{i}
        %next{i} = fadd contract {vector} %square{i}, %sum{i}""",
    "read": """%from{i} = getelementptr i8, ptr %at{i}, i64 %offset
        %read{i} = load {vector}, ptr %from{i}, align 4
        %next{i} = fadd {vector} %sum{i}, %read{i}""",
}


@functools.cache
def probes():
    """Torch's kernels reach neither peak: its matmul depends on the vendor, and small reads on overhead."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten()
    )
    source = "\n".join(probe_source(name, update) for name, update in UPDATES.items())
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    engine.finalize_object()
    return engine


def steps_per_second(name, size, threads):
    """The best rate of a probe, summed over threads that each have their share of `size` bytes."""
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    probe = signature(probes().get_function_address(name))  # ctypes releases the GIL.
    steps_per_pass = math.ceil(size / threads / STEP_BYTES)
    steps = max(4 * steps_per_pass, 500_000)
    buffers = [torch.zeros(steps_per_pass * STEP_BYTES, dtype=torch.uint8) for _ in range(threads)]

    def run(buffer):
        return seconds_per_call(probe, (buffer.data_ptr(), buffer.nbytes, steps))

    with ThreadPoolExecutor(threads) as pool:
        return threads * steps / min(max(pool.map(run, buffers)) for _ in range(TRIALS))


def attention_flops(query, key, value, *args, **kwargs):
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def count(case):
    """The FLOPs of one call's products, and the bytes of its weights, inputs and results."""
    attention = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention_flops}
    with case.grad_mode(), FlopCounterMode(display=False, custom_mapping=attention) as counter:
        results = case.step(case.module)(*case.args)
    layers = [layer for layer in case.module.modules() if not isinstance(layer, nn.Embedding)]
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
    tensors = {*weights, *case.module.buffers(), *leaves(case.args), *leaves(results)}
    return counter.get_total_flops(), sum(tensor.nbytes for tensor in tensors)


def limit(workload, threads):
    """The fewest µs that a call in float32 could take, and what sets that."""
    flops, size = count(Case.build(workload))
    flop_rate = FLOPS_PER_STEP * steps_per_second("multiply", STEP_BYTES, threads)
    bandwidth = STEP_BYTES * steps_per_second("read", size, threads)
    return max(
        (1e6 * flops / flop_rate, f"{cell(flops / 1e6)} MFLOP at {flop_rate / 1e9:.0f} GFLOP/s"),
        (1e6 * size / bandwidth, f"{cell(size / 1e6)} MB at {bandwidth / 1e9:.0f} GB/s"),
    )
