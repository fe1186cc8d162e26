"""The contestants. A set-up turns a case into `(function, args)`.

Some peers have a tuned set-up for inference that wins on large models and loses on small ones.
Both then race, and the faster counts.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from bench.case import leaves, map_leaves
from bench.openvino_process import OpenVINO
from bench.workloads import TRAINING, WORKLOADS

INFERENCE = tuple(name for name in WORKLOADS if name not in TRAINING)
INDUCTOR = ("torch._inductor.compile_fx",)


def eager(case, folder):
    return case.module, case.args


def jitted(case, folder):
    import jitspec

    return jitspec.jit(case.module), case.args


def torchscript(case, folder):
    traced = torch.jit.trace(case.module, case.args, check_trace=False)
    return traced if case.training else torch.jit.freeze(traced), case.args


def torchscript_optimized(case, folder):
    frozen, args = torchscript(case, folder)
    return torch.jit.optimize_for_inference(frozen), args


def torch_compile(case, folder, freezing=False):
    # Dynamo reads the global setting. The option keeps it from sharing code between the two set-ups.
    torch._inductor.config.freezing = freezing
    return torch.compile(case.module, dynamic=False, options={"freezing": freezing}), case.args


def built_once(path, build):
    """Run `build(path)` unless an earlier run did. An interrupted build leaves nothing under that name."""
    if not path.exists():
        unfinished = path.with_stem(f"{path.stem}-{os.getpid()}")
        build(str(unfinished))
        unfinished.replace(path)
    return str(path)


def aot_inductor(case, folder, freezing=False):
    def build(path):
        program = torch.export.export(case.module, case.args)
        torch._inductor.aoti_compile_and_package(
            program, package_path=path, inductor_configs={"freezing": freezing}
        )

    name = f"{case.name}-{case.dtype}-{torch.get_num_threads()}{'-frozen' if freezing else ''}.pt2"
    path = built_once(folder / name, build)
    # This flag drops the locks between concurrent callers. The kernels still use every thread.
    return torch._inductor.aoti_load_package(path, run_single_threaded=True), case.args


def onnx_file(case, folder):
    def build(path):
        torch.onnx.export(case.module, case.args, path, external_data=False, verbose=False)

    return built_once(folder / f"{case.name}-{case.dtype}.onnx", build)


def onnx_runtime(case, folder):
    import onnxruntime

    arrays = [arg.numpy() for arg in leaves(case.args)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    path = onnx_file(case, folder)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {node.name: array for node, array in zip(session.get_inputs(), arrays, strict=True)}
    return session.run, ([node.name for node in session.get_outputs()], feed)


def openvino(case, folder):
    if case.dtype != "float32":
        raise NotImplementedError("it is set to compute in float32")
    arrays = [arg.numpy() for arg in leaves(case.args)]
    return OpenVINO(onnx_file(case, folder), arrays, torch.get_num_threads()), ()


def jax_jit(case, folder):
    import jax

    from bench.jax_models import MODELS, to_jax

    # Calls then return finished results, and skip the hand-over to another thread.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    return jax.jit(MODELS[case.name](case.module)), map_leaves(to_jax, case.args)


@dataclass(frozen=True)
class Contestant:
    title: str
    prepare: Callable
    imports: tuple = ()  # Loaded before the clock starts. The contestant is skipped if one is missing.
    workloads: tuple = tuple(WORKLOADS)
    tuned: Callable | None = None
    first_calls: int = 1  # The calls that count towards its time to the first result.
    writes_inputs: bool = True  # False where the format has no in-place writes to check.

    def setups(self, workload):
        if workload not in self.workloads:
            return []
        return [self.prepare, self.tuned] if self.tuned and workload in INFERENCE else [self.prepare]


CONTESTANTS = {
    "jitspec": Contestant("jitspec", jitted, ("jitspec",), first_calls=3),
    "eager": Contestant("eager", eager),
    "torchscript": Contestant("TorchScript", torchscript, tuned=torchscript_optimized),
    "compile": Contestant(
        "torch.compile", torch_compile, INDUCTOR, tuned=partial(torch_compile, freezing=True)
    ),
    "aoti": Contestant(
        "AOTInductor", aot_inductor, INDUCTOR, INFERENCE, tuned=partial(aot_inductor, freezing=True)
    ),
    "onnx": Contestant(
        "ONNX Runtime", onnx_runtime, ("onnxruntime", "onnxscript"), INFERENCE, writes_inputs=False
    ),
    "openvino": Contestant("OpenVINO", openvino, ("onnxscript",), INFERENCE, writes_inputs=False),
    "jax": Contestant("JAX", jax_jit, ("jax",), ("hit", "lstm_step", "lstm_loop"), writes_inputs=False),
}

DEFAULT_PEERS = ("eager", "torchscript", "compile", "onnx", "openvino")
# JAX runs a rewrite of the model, so it is shown but never counts as the best peer.
RANKED_PEERS = (*DEFAULT_PEERS, "aoti")
ALL_PEERS = (*RANKED_PEERS, "jax")
