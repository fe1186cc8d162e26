"""The peers for whole jobs. Each turns a job into its `step`."""

import os
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from bench.job_timing import build

SAMPLED_STEPS = 20
XLA_ONE_THREAD = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"


def torch_compile(job, **settings):
    import torch._inductor.compile_fx  # imports are not counted

    def compiled(target):
        if not isinstance(target, nn.Module):
            return torch.compile(target, **settings)
        target.forward = torch.compile(target.forward, **settings)  # so that `generate` reaches it
        return target

    return build(job, compiled)


def jax_twin(job):
    os.environ.setdefault("XLA_FLAGS", XLA_ONE_THREAD)
    import jax

    from bench.jax_steps import TWINS

    jax.config.update("jax_cpu_enable_async_dispatch", False)  # saves the hand-over to another thread
    return TWINS[job.__name__]()


class NotExportable(Exception):
    pass


class Flat(nn.Module):
    """A target that takes and returns a flat sequence of tensors, as an ONNX model does."""

    def __init__(self, target, keywords):
        super().__init__()
        self.target, self.keywords = target, keywords

    def call(self, *tensors):
        positional = len(tensors) - len(self.keywords)
        keywords = dict(zip(self.keywords, tensors[positional:], strict=True))
        output = self.target(*tensors[:positional], **keywords)
        if isinstance(self.target, nn.TransformerEncoder):
            # Its nested-tensor path gives zeros for the padding, but an export takes the other path.
            return output.masked_fill(keywords["src_key_padding_mask"][..., None], 0)
        return output

    def forward(self, *tensors):
        return tuple(tree_leaves(self.call(*tensors)))


def sample_calls(job):
    """The job's target, and its arguments in the first few steps."""
    targets, calls = [], []

    def spying(target):
        if hasattr(target, "generate") and target.can_generate():
            raise NotExportable("`generate` passes a cache object, which is no ONNX input")

        def spy(*args, **kwargs):
            targets.append(Flat(target, list(kwargs)))
            calls.append((*args, *kwargs.values()))
            return target(*args, **kwargs)

        return spy

    step = build(job, spying)
    for number in range(SAMPLED_STEPS):
        step(number)
    return targets[0].eval(), calls


def dynamic_axes(calls):
    """For each argument, the axes whose sizes differ between the calls."""
    for tensors in zip(*calls, strict=True):
        sizes_by_axis = zip(*(tensor.shape for tensor in tensors), strict=True)
        yield [axis for axis, sizes in enumerate(sizes_by_axis) if len(set(sizes)) > 1]


def export(module, calls, path, dynamo):
    # The exporters take a size of 1 for a constant.
    example = min(calls, key=lambda tensors: sum(tensor.shape.count(1) for tensor in tensors))
    axes = {f"input{index}": each for index, each in enumerate(dynamic_axes(calls))}
    if dynamo:
        shapes = tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes.values())
        options = {"dynamic_shapes": (shapes,)}
    else:
        options = {"dynamic_axes": axes}
    with torch.no_grad():
        torch.onnx.export(
            module, example, path, input_names=list(axes), dynamo=dynamo, verbose=False, **options
        )
    return list(axes)


def onnx_runtime(job, dynamo):
    """The model is exported before the job starts, and the export is not timed."""
    import onnxruntime

    module, calls = sample_calls(job)
    with torch.no_grad():
        _, structure = tree_flatten(module.call(*calls[0]))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        inputs = export(module, calls, path, dynamo)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    outputs = [node.name for node in session.get_outputs()]

    def exported(*args, **kwargs):
        feed = {name: arg.numpy() for name, arg in zip(inputs, (*args, *kwargs.values()), strict=True)}
        results = [torch.from_numpy(array) for array in session.run(outputs, feed)]
        return results[0] if structure.is_leaf() else tree_unflatten(results, structure)

    return build(job, lambda target: exported)
