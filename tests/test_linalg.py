"""Small linear algebra and distances as native code."""

import math

import pytest
import torch
from checks import assert_native, assert_same, check_native, counted, entries
from torch import linalg
from torch.utils._pytree import tree_leaves

import jitspec
from jitspec.backends import native
from jitspec.backends.native.codegen import target
from jitspec.backends.native.ir.evaluator import evaluate
from jitspec.backends.native.ir.verifier import verify
from jitspec.backends.native.lower.lowering import lower

aten = torch.ops.aten


def general(*shape, dtype=torch.float32):
    """Well conditioned, and in need of pivoting."""
    torch.manual_seed(0)
    return linalg.qr(torch.randn(*shape, shape[-1], dtype=dtype)).Q.contiguous() * 1.1


def definite(*shape, dtype=torch.float32):
    a = general(*shape, dtype=dtype).tril()
    return a @ a.mT + torch.eye(shape[-1])


def everything(a, spd, b):
    root, (factors, pivots) = linalg.cholesky(spd), linalg.lu_factor(a)
    return (
        aten._linalg_solve_ex(a, b),
        aten._linalg_det(a),
        linalg.inv(a),
        (root, torch.cholesky_solve(b, root), linalg.solve_triangular(root, b, upper=False)),
        (pivots, linalg.lu_solve(factors, pivots, b, adjoint=True)),
    )


@pytest.mark.parametrize("shape", [(3,), (19, 2), (3, 7), (2, 21)], ids=str)
def test_factorisations_and_solvers(shape):
    check_native(everything, general(*shape), definite(*shape), torch.randn(*shape, 5))


def test_routines_print_verify_and_evaluate():
    def function(a, spd, b):
        return *tree_leaves(everything(a, spd, b)), *b.topk(2), *b.sort(1), *b.median(0)

    fast, args = jitspec.jit(function), (general(2, 3), definite(2, 3), torch.randn(2, 3, 4))
    expected = list(fast(*args))
    trace = entries(fast)[0].recorded
    by_name = dict(zip(("a", "spd", "b"), args, strict=True))
    lowered = lower(trace.graph)
    for stage in native.stages(lowered, native.PASSES):
        verify(lowered)
        results = evaluate(lowered, [by_name[value.name] for value in trace.graph.inputs])
        torch.testing.assert_close(results, expected, msg=stage)
    assert "= Cholesky(precision=torch.float32) of [3, 3] by [3, 1] from spd[9*i]" in str(lowered)


def test_other_sides_layouts_and_broadcasts():
    def function(a, spd, b):
        upper = linalg.cholesky(spd.triu(), upper=True)
        return (
            linalg.solve(a, b, left=False),
            linalg.solve(a, b[0, 0]),
            aten._linalg_slogdet(a),
            torch.lu_unpack(*linalg.lu_factor(a)),
            torch.cholesky_inverse(upper, upper=True),
            linalg.solve_triangular(spd, b, upper=True, left=False, unitriangular=True),
        )

    double = torch.float64
    b = torch.randn(1, 2, 5, dtype=double)
    check_native(function, general(3, 5, dtype=double).mT, definite(5, dtype=double), b)


@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 32), (32, 16)])
def test_narrower_vectors(monkeypatch, vector_bytes, registers):
    chosen = target.host()._replace(vector_bytes=vector_bytes, registers=registers)
    monkeypatch.setattr(target, "host", lambda: chosen)
    check_native(lambda a, spd: (linalg.inv(a), linalg.cholesky(spd)), general(5, 5), definite(9))


def test_one_entry_serves_all_batches():
    def function(a, b):
        return linalg.solve(a, b), linalg.cholesky(a @ a.mT).logdet()

    fast = jitspec.jit(function, warmup=0, strict=True)
    for count in (4, 5, 6):
        fast(general(count, 3), torch.randn(count, 3))
    for count in (2, 8, 9, 100):
        args = general(count, 3), torch.randn(count, 3)
        assert_same(counted(fast, *args, expect="hit"), function(*args))
    assert_native(fast)


BAD = [
    [[1, 2, 3], [2, 4, 6], [1, 0, 1]],
    [[1, 2, 3], [4, 5, 6], [7, 8, 9]],
    [[1, 0.1, 0], [0, 1, 1], [3, 0.3, 0]],
    [[1, 0, 0], [0, -1, 0], [0, 0, 1]],
    [[1, 1, 0], [1, 1, 0], [0, 0, 1]],
    [[1, 0, math.nan], [0, 1, 0], [0, 0, 1]],
    [[1, 0, 0], [0, 1, 0], [math.nan, 0, 1]],
    [[1, 0, 0], [0, math.inf, 0], [0, 0, 1]],
    [[0, 0, 0]] * 3,
]


@pytest.mark.parametrize(
    "function", [linalg.inv, linalg.inv_ex, linalg.cholesky, linalg.cholesky_ex, linalg.slogdet]
)
def test_bad_matrices_behave_as_in_eager(function):
    def outcome(call, a):
        try:
            return call(a)
        except linalg.LinAlgError as error:
            return [ord(letter) for letter in str(error)]

    fast, batch = jitspec.jit(lambda a: function(a), warmup=0), definite(9, 3)
    fast(batch)
    for matrix in BAD:
        a = batch.clone()
        a[8] = torch.tensor(matrix)
        assert_same(outcome(fast, a), outcome(function, a))
        counted(fast, batch, expect="hit")


def test_rounding_decides_as_in_eager_whether_a_matrix_of_low_rank_is_definite():
    fast = jitspec.jit(lambda a: linalg.cholesky_ex(a).info, warmup=0)
    torch.manual_seed(0)
    for root in torch.randn(2000, 30, 29):
        a = root @ root.T
        assert fast(torch.eye(30)) == 0  # so that kernels are not paused
        assert fast(a) == linalg.cholesky_ex(a).info


def test_rounding_decides_as_in_eager_whether_a_matrix_of_low_rank_is_singular():
    fast = jitspec.jit(lambda a: linalg.inv_ex(a).info, warmup=0)
    torch.manual_seed(0)
    matrices, regular = torch.randn(50_000, 3, 3), general(3)
    matrices[..., 1] = matrices[..., 0] + matrices[..., 2] / 400  # a small pivot hides the last one
    for a in matrices[linalg.inv_ex(matrices).info > 0]:
        assert fast(regular) == 0  # so that kernels are not paused
        assert fast(a) == linalg.inv_ex(a).info
    assert_native(fast)


@pytest.mark.parametrize(("dtype", "large"), [(torch.float32, 1e25), (torch.float64, 1e200)])
def test_a_determinant_overflows_as_in_eager(dtype, large):
    fast = jitspec.jit(lambda a: a.det(), warmup=0)
    for powers in [(1, 1, -1, -1), (1, -1, 1, -1), (-1, -1, 1, 1)]:
        for a in (torch.eye(4, dtype=dtype), (large ** torch.tensor(powers, dtype=dtype)).diag()):
            assert_same(fast(a), a.det())


def test_solvers_overflow_as_in_eager():
    def solve(a, b):
        return linalg.solve_ex(a, b), linalg.solve_triangular(a, b, upper=False), torch.cholesky_solve(b, a)

    fast, eye, ones = jitspec.jit(solve, warmup=0), torch.eye(3), torch.ones(3, 2)
    cancels = torch.tensor([[4.0, 0, 0], [0, 4, 0], [4e20, -4e20, 4e20]])
    doubles = torch.tensor([[8.0, 0, 8], [-8, 8, 8], [-8, -8, 8]])
    for a, b in [(cancels, ones * 1e20), (doubles, ones * 1e38), (eye * 1e-39, ones * 1e-39)]:
        fast(eye, ones)  # so that kernels are not paused
        assert_same(fast(a, b), solve(a, b))
    assert_native(fast)


def test_a_matrix_is_declined_by_its_condition_and_not_by_its_pivots():
    fast = jitspec.jit(lambda a: linalg.inv_ex(a), warmup=0)
    fast(general(32))

    def is_replayed(a):
        before = entries(fast)[0].replays
        assert_same(counted(fast, a, expect="hit"), linalg.inv_ex(a), rtol=1e-3, atol=1e-5)
        return entries(fast)[0].replays > before

    integers = torch.randint(-4, 5, (32, 31)).float()
    assert not is_replayed(general(32))
    assert is_replayed(torch.eye(32) - torch.ones(32, 32).tril(-1))  # each of its pivots is 1
    assert not is_replayed(general(32) * torch.logspace(0, 20, 32))  # columns may have any scales
    assert is_replayed(integers @ integers.T)


def test_kernels_that_keep_declining_are_paused():
    def step(state, a):
        return a.det() + state.add_(1)

    fast, state = jitspec.jit(step, warmup=0, strict=True), torch.zeros(())
    singular, regular = torch.ones(2, 2), torch.eye(2)

    def replays(a, calls):
        before = entries(fast)[0].replays
        for _ in range(calls):
            assert state + 1 + a.det() == counted(fast, state, a, expect="hit")
        return entries(fast)[0].replays - before

    fast(state, regular)
    for _ in range(3):  # a single one costs no other call its kernels
        assert (replays(singular, 1), replays(regular, 2)) == (1, 0)
    assert replays(singular, 16) == 16  # kernels run on calls 1, 2, 4, 8 and 16
    assert replays(regular, 20) == 15


def test_an_abandoned_solve_undoes_earlier_writes():
    def step(state, a):
        return linalg.inv_ex(a + state.add_(1)).info

    fast, state = jitspec.jit(step, warmup=0), torch.zeros(2, 2)
    for _ in range(3):
        fast(state, torch.eye(2))
    assert fast(state, torch.zeros(2, 2)) == 2
    assert state.eq(4).all()


def test_a_singular_matrix_is_a_hit_that_draws_and_writes_once():
    def step(state, a):
        noise = torch.randn(2)
        return a.det() + noise + state.add_(noise), torch.rand(())

    fast, sides = jitspec.jit(step, warmup=0, strict=True), []
    for call in (fast, step):
        torch.manual_seed(0)
        state, matrices = torch.zeros(2), [torch.eye(2), torch.ones(2, 2)] * 3
        sides.append(([call(state, a) for a in matrices], state, state._version, torch.rand(())))
    assert_same(*sides)
    assert jitspec.stats(fast)[:3] == (5, 1, 0)
    assert_native(fast, whole=False)


def test_one_entry_serves_matrices_of_all_sizes():
    fast = jitspec.jit(everything, warmup=0, strict=True)
    for size in (4, 5, 6, 2, 8, 17, 32, 33):
        args = general(3, size), definite(3, size), torch.randn(3, size, 2)
        assert_same(fast(*args), everything(*args))
    assert jitspec.stats(fast).misses == 2
    assert_native(fast)


def test_an_ill_conditioned_solve_is_as_accurate_as_eager():
    positions = torch.arange(4.0)
    hilbert, b = 1 / (positions + positions[:, None] + 1), torch.ones(4)
    fast = jitspec.jit(lambda a, b: linalg.solve(a, b), warmup=0)
    fast(hilbert, b)
    assert_same(counted(fast, hilbert, b, expect="hit"), linalg.solve(hilbert.double(), b.double()).float())


def test_large_matrices_are_left_to_torch():
    program = check_native(lambda a: linalg.inv(a) + 1, general(100), whole=False)
    assert [why for _, why in program.left_to_torch] == ["torch is as fast on matrices of this size"]


def test_a_training_step_is_native():
    def step(root, mean, x):
        normal = torch.distributions.MultivariateNormal(mean, root @ root.mT)
        loss = linalg.solve(root, mean).sum() + root.det() - normal.log_prob(x).topk(2).values.sum()
        return torch.autograd.grad(loss + torch.cdist(x, root).sum(), (root, mean))

    check_native(step, general(3).requires_grad_(), torch.randn(3, requires_grad=True), torch.randn(5, 3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_backward_pass_of_a_solve_is_native(dynamic):
    def function(a, b):
        return linalg.solve(a, b).sum((1, 2)) * a.det() + linalg.slogdet(a.mT).logabsdet

    fast = jitspec.jit(function, warmup=0, dynamic=dynamic)
    for _ in range(3):
        args = general(5, 3).requires_grad_(), torch.randn(5, 3, 2, requires_grad=True)
        assert_same(*(torch.autograd.grad(call(*args).sum(), args) for call in (fast, function)))
    program = assert_native(fast)
    assert not program.segments and not program.failures
    assert program.backward and not any(part.left_to_torch for part in program.backward)


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_distances_and_their_gradients(order):
    def function(x, y):
        distances = torch.cdist(x, y, order)
        return distances.detach(), torch.autograd.grad(distances.sum(), (x, y))

    torch.manual_seed(0)
    x, y = torch.randn(2, 5, 3), torch.randn(7, 3)
    y[0], x[1, 1, 0], x[1, 2, 1] = x[0, 0], math.nan, math.inf
    check_native(function, x.requires_grad_(), y.requires_grad_())


def test_equal_points_are_at_distance_zero():
    fast, x = jitspec.jit(lambda x: torch.cdist(x, x), warmup=0), torch.randn(40, 30) + 5
    fast(x)
    assert_same(counted(fast, x, expect="hit"), (x - x[:, None]).norm(dim=-1))
    assert not fast(x).diagonal().any()


@pytest.mark.parametrize("coordinates", [3, 20])
def test_distances_of_many_points(coordinates):
    torch.manual_seed(0)
    x, y = torch.randn(30, coordinates), torch.randn(40, coordinates)
    x[1, 1], x[2, 1] = math.nan, math.inf
    check_native(
        lambda x, y: (torch.cdist(x, y), torch.pairwise_distance(x, y[:30])), x, y, atol=1e-4, rtol=0
    )


def two_derivatives(function, matrix):
    (first,) = torch.autograd.grad(function(matrix).sum(), matrix, create_graph=True)
    return first.detach(), torch.autograd.grad(first.square().sum(), matrix)[0]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [lambda a: a.det(), lambda a: (a * 2).det().square()])
def test_the_second_derivative_of_det_is_eagers(function, dynamic):
    """Torch's formula for singular matrices gives NaN at the identity, and has other strides."""
    fast = jitspec.jit(function, warmup=0, dynamic=dynamic)
    identity, singular = torch.eye(3).repeat(2, 1, 1), general(2, 3) * torch.tensor([1, 2, 0])
    fast(general(2, 3).requires_grad_())
    for matrix in (general(2, 3), identity, singular, torch.stack([identity[0], singular[0]]), identity):
        matrix.requires_grad_()
        got = two_derivatives(lambda a: counted(fast, a, expect="hit"), matrix)
        assert_same(got, two_derivatives(function, matrix))
    assert_native(fast)


def test_a_differentiable_pass_through_det_runs_a_hook_once():
    fast, matrix, seen = jitspec.jit(lambda a: a.det(), warmup=0), general(3).requires_grad_(), []
    fast(matrix)
    matrix.register_hook(seen.append)
    torch.autograd.grad(counted(fast, matrix, expect="hit"), matrix, create_graph=True)
    assert len(seen) == 1


def test_the_second_derivative_of_det_inside_the_call():
    fast, identity = jitspec.jit(two_derivatives, warmup=0), torch.eye(3, requires_grad=True)
    for _ in range(2):
        assert_same(fast(linalg.det, identity), two_derivatives(linalg.det, identity))
    assert "differentiates det" in str(jitspec.explain(fast))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function, shape",
    [
        (lambda x: x.prod(), (1, 1)),
        (lambda x: x.prod(-1), (3, 1)),
        (lambda x: (x * 2).prod(0, keepdim=True, dtype=torch.float64), (1, 4)),
        (lambda x: x.prod(0), (3, 1)),
    ],
)
def test_the_second_derivative_of_a_product_of_one_factor(function, shape, dynamic):
    fast, x = jitspec.jit(function, warmup=0, dynamic=dynamic), (torch.rand(shape) + 1).requires_grad_()
    inside, want = jitspec.jit(two_derivatives, warmup=0, dynamic=dynamic), two_derivatives(function, x)
    fast(x)
    for _ in range(2):
        assert_same(two_derivatives(lambda x: counted(fast, x, expect="hit"), x), want)
        assert_same(inside(function, x), want)
    assert_native(fast)


def test_torch_func_differentiates_det_in_a_hit():
    def gradient(a):
        return torch.func.grad(linalg.det)(a)

    gradient(general(3))  # the first transform imports modules
    check_native(gradient, general(3), whole=False)


@pytest.mark.parametrize("function", [lambda a: a.cholesky_inverse(), lambda a: torch.fft.irfft(a) ** 2])
def test_differentiable_gradients_have_eagers_strides(function):
    fast, matrix = jitspec.jit(function, warmup=0), definite(2, 4, dtype=torch.float64).requires_grad_()
    fast(matrix)
    got = two_derivatives(lambda a: counted(fast, a, expect="hit"), matrix)
    assert_same(got, two_derivatives(function, matrix))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cross_rounds_each_product_of_halves(dtype):
    a, b = torch.randn(2, 50, 3, generator=torch.Generator().manual_seed(0)).to(dtype)
    check_native(lambda a, b: linalg.cross(a, b), a, b, rtol=0, atol=0)
