"""Compiled backward passes behave as eager's autograd does."""

import copy
import gc
import os
import pickle
import weakref

import data_parallel
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from checks import assert_native, entries
from torch import nn, randn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import jitspec
from bench import workloads


def compare(function, scenario, *shapes, nodes=None):
    """`scenario(f, *inputs)` must give the same with compiled `function` as with eager."""
    fast = jitspec.jit(function, warmup=0)
    inputs = [randn(shape) for shape in shapes]
    fast(*(x.clone().requires_grad_() for x in inputs))
    results = []
    for f in (fast, function):
        torch.manual_seed(1)
        results.append(scenario(f, *(x.clone().requires_grad_() for x in inputs)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert jitspec.stats(fast).hits
    programs = assert_native(fast, whole=False).backward
    assert programs if nodes is None else len(programs) == nodes, entries(fast)[-1].native.left_to_torch


def gradients(f, *inputs):
    outputs = tree_leaves(f(*inputs))
    sum(out.sin().sum() for out in outputs if out.requires_grad).backward()
    return outputs, [out.requires_grad for out in outputs], [x.grad for x in inputs]


@pytest.mark.parametrize("name", [*workloads.TRAINING, "encoder", "conv_stream", "cnn"])
def test_models_train_natively(name):
    model, args = {**workloads.TRAINING, **workloads.LATENCY}[name]()
    twin = copy.deepcopy(model)
    fast = jitspec.jit(model, warmup=0)
    for _ in range(2):  # the second pass accumulates
        for each in (fast, twin):
            sum(out.square().mean() for out in tree_leaves(each(*args))).backward()
    torch.testing.assert_close(
        *([p.grad for p in m.parameters()] for m in (model, twin)), rtol=1e-4, atol=1e-5
    )
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    program = assert_native(fast)
    assert program.backward and not any(backward.left_to_torch for backward in program.backward)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_torch_recurrent_layers_train_natively(kind):
    layer = kind(3, 4, 2, batch_first=True, bidirectional=True, dropout=0.2)
    compare(layer, gradients, (2, 5, 3), nodes=4 if kind is nn.LSTM else 3)  # the steps, and each result


def test_a_hook_on_an_output_sees_the_gradient_from_another():
    def scenario(f, x):
        hidden, out, seen = *f(x), []
        hidden.register_hook(lambda grad: seen.append(grad.clone()) or grad * 2)
        out.sum().backward()
        return seen, x.grad

    compare(lambda x: (h := x.tanh(), h * 4), scenario, 5, nodes=2)


def test_an_output_that_is_a_view_still_gets_its_gradient():
    def scenario(f, x, w):
        hidden, out = f(x, w)
        return torch.autograd.grad(out.sum(), (hidden, x, w))

    compare(lambda x, w: (h := F.linear(x, w, w[0]), h.tanh() * 2), scenario, (2, 3, 4), (4, 4), nodes=2)


def test_torch_lstm_cell_returning_both_states():
    compare(nn.LSTMCell(3, 4), gradients, (2, 3), nodes=3)


def test_writes_through_data_and_a_replaced_weight():
    def function(x, w):
        w.data.mul_(0.5)
        return F.linear(x, w).tanh()

    def scenario(f, x, w):
        out = f(x, w)
        w.data = w.data + 1
        out.sum().backward()
        return x.grad, w.grad, w._version

    compare(function, scenario, (2, 3), (3, 3), nodes=1)
    compare(lambda x, w: F.linear(x, w).tanh(), scenario, (2, 3), (3, 3), nodes=1)


def test_a_write_through_data_leaves_the_version_alone():
    average = torch.zeros(3)

    def function(x):
        average.data.mul_(0.9).add_(x.detach())
        return x.tanh()

    compare(function, gradients, 3, nodes=1)
    assert average._version == 0


def test_independent_outputs_are_differentiated_one_at_a_time():
    def scenario(f, x, y):
        first, second = f(x, y)
        first.sum().backward()
        untouched = y.grad
        second.sum().backward()
        return untouched, x.grad, y.grad

    compare(lambda x, y: (x.exp() * y.detach(), (y * x).sin()), scenario, 5, 5, nodes=2)


def test_unused_frozen_shared_and_integer_parts():
    frozen = randn(5, 5)

    def function(x, unused, shared):
        scores = (x @ shared @ frozen @ shared).relu_()
        return scores, scores.argmax(), scores.detach() * 2, x, x[1:].t(), scores.t()

    compare(function, gradients, (3, 5), 5, (5, 5), nodes=1)


def test_writes_in_place_inside():
    def function(x, w):
        out = torch.zeros(3, 2, 4)
        for t in range(3):
            out[t] = F.linear(x[None] * t, w)[0].sigmoid_()
        return out, F.linear(x[None], w).relu_()

    compare(function, gradients, (2, 5), (4, 5))


def test_several_forwards_then_retained_backwards():
    def scenario(f, x):
        loss = (f(f(x)) + f(x * 2)).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return x.grad

    compare(lambda x: (x * x).tanh() * 3, scenario, 7)


@pytest.mark.parametrize(("changed", "raises"), [(0, True), (1, False), (2, True), (3, False)])
def test_only_changes_to_saved_tensors_raise(changed, raises):
    def scenario(f, x, bias):
        x, bias = x * 1, bias * 1
        tensors = x, bias, *f(x, bias)
        tensors[changed].mul_(2)
        try:
            (tensors[2] + tensors[3]).sum().backward()
        except RuntimeError as error:
            assert raises and "inplace operation" in str(error)
        else:
            assert not raises
        return 0

    compare(lambda x, bias: (x.sin().exp(), x.cos() + bias), scenario, 4, 4)


def test_dropout_and_double_backward():
    def scenario(f, x, w):
        c, h = f(x, w)
        (slope,) = torch.autograd.grad((c + h).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope, x.grad, w.grad, torch.rand(1)

    compare(lambda x, w: (c := F.dropout(x @ w, 0.3).tanh(), (c @ w).sin()), scenario, (3, 4), (4, 4))


def test_batched_and_sparse_tangents():
    def scenario(f, x):
        return torch.autograd.grad(f(x), x, torch.eye(4), is_grads_batched=True)

    compare(lambda x: x.sin() * x.flip(0), scenario, 4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    fast = jitspec.jit(lambda x: x.sin().exp())
    for _ in range(5):
        x = randn(4)
        sides = [lambda x, f=f: checkpoint(f, x, use_reentrant=reentrant) for f in (fast, fast.__wrapped__)]
        torch.testing.assert_close(*(gradients(side, x.clone().requires_grad_()) for side in sides))
    assert any(entry.native.backward for entry in entries(fast) if entry.native) == reentrant


def test_a_custom_function_keeps_its_backward():
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x > 0).float()

        @staticmethod
        def backward(ctx, grad):
            return grad / (1 + ctx.saved_tensors[0].abs()) ** 2

    compare(lambda x: Spike.apply(x * 2) * x, gradients, 6, nodes=0)


def test_a_custom_operator_keeps_its_backward():
    @torch.library.custom_op("training::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_autograd(lambda ctx, grad: grad * 7)
    fast, x = jitspec.jit(lambda x: double(x.sin()), warmup=0), randn(4, requires_grad=True)
    for _ in range(3):
        torch.testing.assert_close(torch.autograd.grad(fast(x).sum(), x)[0], 7 * x.cos())


def test_a_tensor_that_is_made_with_requires_grad():
    compare(lambda x: (x * 2, torch.ones(2, requires_grad=True)), gradients, 4, nodes=0)


def test_circular_padding_writes_through_views_of_a_new_tensor():
    compare(lambda x: F.pad(x, (1, 2), "circular"), gradients, (1, 2, 5))


def test_cross_entropy():
    labels, weight = torch.tensor([2, 0, -100, 1]), torch.rand(3)
    compare(lambda x: F.cross_entropy(x, labels, weight), gradients, (4, 3), nodes=1)


def test_backward_frees_what_the_call_held():
    fast = jitspec.jit(lambda x, w: (x @ w).tanh().sum(), warmup=0)
    w = randn(4, 4, requires_grad=True)
    fast(randn(2, 4), w)
    x = randn(2, 4)
    loss, reference = fast(x, w), weakref.ref(x)
    gc.disable()
    try:
        del x
        loss.backward()
        assert reference() is None
    finally:
        gc.enable()


def _train(model, rank):
    optimizer, data = torch.optim.SGD(model.parameters(), lr=0.1), torch.Generator().manual_seed(rank)
    for _ in range(6):
        optimizer.zero_grad()
        model(randn(8, 48, generator=data)).square().mean().backward()
        optimizer.step()


def _distributed_worker(rank, store, pickled):
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for wrap in (nn.parallel.DistributedDataParallel, fully_shard):
        fast, eager = pickle.loads(pickled)
        for model in (fast, eager):
            _train(wrap(model), rank)
        weights = [
            [getattr(p, "full_tensor", p.clone)() for p in model.parameters()] for model in (fast, eager)
        ]
        torch.testing.assert_close(*weights)
        if wrap is not fully_shard:
            assert assert_native(fast).backward
    data_parallel.check_options(rank)
    dist.barrier()
    os._exit(0)  # gloo's threads sometimes abort an interpreter that is shutting down


def test_distributed_training_in_spawned_workers(tmp_path):
    model = workloads.policy()
    pickled = pickle.dumps((jitspec.jit(copy.deepcopy(model)), model))
    torch.multiprocessing.spawn(_distributed_worker, (tmp_path / "store", pickled), nprocs=2)
