"""Runs OpenVINO in a process of its own, because it can crash. That process never imports torch."""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

from bench import timing

infer = None  # Set in the other process, by `load`.


def load(path, arrays, threads):
    import openvino

    global infer
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # Its default is bfloat16, on a processor that has it.
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    for tensor, array in zip(request.input_tensors, arrays, strict=True):
        tensor.data[...] = array
    infer = partial(request.infer, share_outputs=True)


def outputs():
    return [array.copy() for array in infer().to_tuple()]


def seconds_per_call(calls, threaded):
    infer()  # Wakes its threads, which went to sleep while this process waited for its turn.
    seconds = timing.seconds_per_call(infer, (), calls)
    if threaded:
        timing.wait_for_idle_threads()
    return seconds


class OpenVINO:
    """An ONNX model with its inputs bound once. The other process ends when this object is dropped."""

    def __init__(self, path, arrays, threads):
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.threaded = threads > 1
        self.ask(load, path, arrays, threads)

    def ask(self, function, *args):
        return self.process.submit(function, *args).result()

    def __call__(self):
        return self.ask(outputs)

    def own_seconds_per_call(self, calls):
        try:
            return self.ask(seconds_per_call, calls, self.threaded)
        except BrokenProcessPool:
            return math.inf  # The others' rounds go on, and the check of its answer reports the crash.
