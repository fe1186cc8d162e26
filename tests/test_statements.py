"""Statements print, are checked, and can be run stage by stage to find a wrong result."""

import re

import pytest
import torch
import torch.nn.functional as F
from checks import check_native, entries
from programs import small_caches

import jitspec
from jitspec.backends import native
from jitspec.backends.native.assemble.assembler import Assembler
from jitspec.backends.native.ir.evaluator import evaluate
from jitspec.backends.native.ir.expressions import load
from jitspec.backends.native.ir.statements import Contract, Lowered, Map, Segment
from jitspec.backends.native.ir.verifier import InvalidStatement, verify
from jitspec.backends.native.ir.views import View
from jitspec.backends.native.lower.looping import lower_loop
from jitspec.backends.native.lower.lowering import lower
from jitspec.backends.native.machine.disassembler import decode
from jitspec.core import evaluator
from jitspec.core.ir import Scan


def cell(x, w):
    gate = torch.sigmoid(x @ w + 1)
    return torch.linalg.pinv(gate).tanh()


def unrolled(x, w):
    h = x[0]
    for row in x:
        h = torch.tanh(h + row[None] @ w)
    return torch.cat([h, h * 2], 1)


def indexed(x, w):
    rows = x.argmax(1)
    return w.index_add(0, rows, x).cumsum(1).softmax(0), w[rows].half() // 0.5, rows % 3 << 1


def convolved(x, w):
    y = F.conv2d(x.view(8, 1, 2, 4), w[:, :4].reshape(8, 1, 2, 2), padding=1)
    return F.layer_norm(F.gelu(F.max_pool2d(y, 2)).flatten(1), [16]) @ w.repeat(2, 1)


def writing(x, w):
    x.mul_(2)
    return w[x.long().abs().sum(1) % 8]


FUNCTIONS = [cell, unrolled, indexed, convolved, writing]


def arguments():
    return torch.randn(8, 8), torch.randn(8, 8)


def recorded(function, *args):
    fast = jitspec.jit(function, strict=True)
    fast(*args)
    return entries(fast)[0].trace.graph


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_stage_means_what_the_graph_does(function):
    graph = recorded(function, *arguments())
    lowered = lower(graph)
    with small_caches():
        for stage in native.stages(lowered, native.PASSES):
            ours = arguments()
            theirs = [tensor.clone() for tensor in ours]
            got, want = evaluate(lowered, ours), evaluator.evaluate(graph, theirs)
            torch.testing.assert_close((got, ours), (want, theirs), atol=1e-3, rtol=1e-2, msg=stage)
            assert str(lowered)


@pytest.mark.parametrize("reverse", [False, True])
def test_every_stage_of_a_loop_means_what_the_scan_does(reverse):
    def function(h, xs, w):
        return jitspec.scan(lambda h, x: (torch.tanh(h + x @ w), h * 2), h, xs, reverse=reverse)

    args = torch.randn(2, 4), torch.randn(19, 2, 4), torch.randn(4, 4)
    (scan,) = [node.op for node in recorded(function, *args).nodes if type(node.op) is Scan]
    lowered = lower_loop(scan.body, scan.carried, scan.scanned, scan.reverse)
    for _ in native.stages(lowered, native.PASSES):
        stack = torch.empty(19, 2, 4)
        (final,) = evaluate(lowered, (19, *args, stack))
        torch.testing.assert_close((final, stack), function(*args))
    assert "repeat length // 8 times" in str(lowered)


@pytest.mark.parametrize("left_out", ["fuse", "batch_matmuls", "chunk_batches", "elide_copies"])
def test_an_optional_pass_can_be_left_out(left_out, monkeypatch):
    passes = [step for step in native.PASSES if step.__name__ != left_out]
    assert len(passes) < len(native.PASSES)
    monkeypatch.setattr(native, "PASSES", passes)
    for function in (unrolled, writing):
        check_native(function, *arguments(), atol=1e-4, rtol=1e-4)


def test_statements_print_with_the_graphs_names_and_the_users_lines():
    text, line = str(lower(recorded(cell, *arguments()))), cell.__code__.co_firstlineno
    assert "buffer x: f32[64], the tensor x" in text
    assert re.search(rf"for i < 8, j < 8, k < 8: +# aten.mm \(\S*test_statements.py:{line + 1}\)", text)
    assert "v0[8*i + j] = sum over k of x[8*i + k] * w[j + 8*k]" in text
    assert "v2[8*i + j] = sigmoid(v1[8*i + j])" in text
    assert re.search(r"v3 = call aten.linalg_pinv\S*\(v2", text)


def test_the_parts_of_a_statement_print():
    x = View.new([2, 3], torch.float32)
    assert repr(x.flip(1)) == "t0[3*i - 1*j + 2] for i < 2, j < 3"
    doubled = load(x) * 2
    assert repr(doubled * (doubled - 1)) == "e0 = t0[3*i + j] * 2\ne0 * (e0 - 1)"


def test_the_verifier_finds_broken_statements():
    x, y = View.new([2, 3], torch.float32), View.new([2, 3], torch.float32)
    fill = Map(x, load(x).like(1))
    broken = {
        "outside its buffer": Map(y, load(x._replace(offset=1))),
        "nothing has written": Map(x, load(y)),
        "different shapes": Contract(y, x, x.transpose(), None),
    }
    verify(Lowered(None, [Segment([], [fill, Map(y, load(x))])], {}, {}))
    for words, statement in broken.items():
        with pytest.raises(InvalidStatement, match=words):
            verify(Lowered(None, [Segment([], [fill, statement])], {}, {}))


def test_an_instruction_is_encoded_checked_and_decoded_by_its_declaration():
    assembler = Assembler()
    assembler.emit("kernel", 16, 0, 0, [(2, 64), (3, 0)], [7], [])
    assembler.point_here(assembler.emit("jump", 0), "to")
    (_, kernel, fields), (_, _, jump) = decode(assembler.words)
    assert kernel.name == "kernel" and jump == {"to": assembler.position}
    assert fields["operands"] == [{"slot": 2, "byte_offset": 64}, {"slot": 3, "byte_offset": 0}]
    assert fields["parameters"] == [{"bits": 7}]
    for operands in [(16, 0, 0, []), (16, 0, 0, [(2,)], [], [])]:
        with pytest.raises(TypeError, match="`kernel` takes"):
            assembler.emit("kernel", *operands)
