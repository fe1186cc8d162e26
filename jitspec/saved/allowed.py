"""The operators that a saved program may call, and their names in the file.

None of them touches a file, a process or a global setting, or takes an address.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch

from ..core import ir
from ..frontend.precision.aliases import expect_overlaps
from ..host import torch_private
from .errors import ProgramError, need

SCAN = "jitspec.scan"
# Allowed besides those that torch tags as pointwise or as reductions. In-place forms are implied.
_NAMES = set(torch_private.RECURRENT) | set(
    """
    alias as_strided broadcast_to chunk detach diagonal expand flatten movedim narrow permute reshape select
    slice split split_with_sizes squeeze t tensor_split transpose unbind unflatten unfold unsafe_split
    unsafe_split_with_sizes unsqueeze view view_as_complex view_as_real _conj _neg_view _unsafe_view

    arange bartlett_window blackman_window empty empty_like empty_strided eye fft_fftfreq fft_rfftfreq fill
    full full_like hamming_window hann_window kaiser_window linspace logspace new_empty new_empty_strided
    new_full new_ones new_zeros ones ones_like scalar_tensor tril_indices triu_indices zero zeros zeros_like

    block_diag cat channel_shuffle clone col2im constant_pad_nd copy diag_embed diagonal_copy diagonal_scatter
    flip im2col narrow_copy pad pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d
    reflection_pad3d repeat repeat_interleave replication_pad1d replication_pad2d replication_pad3d roll rot90
    select_scatter slice_scatter stack tile tril triu _to_copy _pack_padded_sequence _pad_packed_sequence

    bincount bucketize embedding embedding_renorm gather histc index index_add index_copy index_fill index_put
    index_reduce index_select isin masked_fill masked_scatter masked_select nonzero nonzero_static one_hot put
    scatter scatter_add scatter_reduce searchsorted take unique_consecutive unique_dim where _embedding_bag
    _embedding_bag_forward_only _index_put_impl _unique _unique2 _unsafe_index

    all allclose amax amin aminmax any argmax argmin count_nonzero cummax cummin cumprod cumsum dist equal
    kthvalue linalg_vector_norm logcumsumexp logsumexp max mean median min mode nanmedian nansum norm prod
    quantile renorm sort std std_mean sum topk trace var var_mean _is_all_true _is_any_true
    _local_scalar_dense _assert_async _assert_tensor_metadata

    addbmm addmm addmv addr baddbmm bmm dot mm mv vdot _addmm_activation _cdist_forward _euclidean_dist
    _int_mm _pdist_forward _trilinear cholesky cholesky_inverse cholesky_solve linalg_cholesky_ex linalg_cross
    linalg_eig linalg_householder_product linalg_inv_ex linalg_lstsq linalg_lu linalg_lu_factor_ex
    linalg_matrix_exp linalg_pinv linalg_qr linalg_solve_triangular triangular_solve _linalg_check_errors
    _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd _fft_c2c _fft_c2r _fft_r2c
    linalg_cond linalg_eigvals linalg_eigvalsh linalg_matrix_rank linalg_svdvals nanquantile
    corrcoef cov geqrf histogram linalg_lu_solve lu_unpack ormqr _conj_physical

    abs celu clamp complex conj_physical elu floor_divide gelu glu hardshrink hardsigmoid hardswish hardtanh
    heaviside leaky_relu log_sigmoid_forward log_softmax mish polar rrelu_with_noise rsub silu softmax
    softplus softshrink threshold __lshift__ __rshift__ __ilshift__ __irshift__ _log_softmax _masked_softmax
    _prelu_kernel _safe_softmax _softmax

    adaptive_max_pool2d adaptive_max_pool3d affine_grid_generator avg_pool2d avg_pool3d convolution
    grid_sampler_2d grid_sampler_3d layer_norm max_pool1d max_pool2d_with_indices max_pool3d_with_indices
    max_unpool2d max_unpool3d native_batch_norm native_group_norm native_layer_norm
    scaled_dot_product_attention
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d _adaptive_avg_pool2d _adaptive_avg_pool3d _native_batch_norm_legit
    _native_batch_norm_legit_no_training _native_multi_head_attention
    _scaled_dot_product_flash_attention_for_cpu _transformer_encoder_layer_fwd _upsample_bicubic2d_aa
    _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    _weight_norm_interface

    binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss nll_loss2d_forward
    nll_loss_forward smooth_l1_loss soft_margin_loss ctc_loss multi_margin_loss multilabel_margin_loss_forward

    bernoulli binomial cauchy dropout exponential geometric log_normal multinomial native_dropout normal
    poisson rand rand_like randint randint_like randn randn_like random randperm uniform _sample_dirichlet
    _standard_gamma
    """.split()
)
_TAGS = {"pointwise", "reduction"}
# Python bindings that have no operator of the same name.
_BINDINGS = set("tensor as_tensor asarray from_numpy new_tensor new tolist numpy".split())
_OWNERS = {"torch": torch, "Tensor": torch.Tensor}
_OWNERS |= {
    name.rpartition(".")[2].lstrip("_"): operator.attrgetter(name.partition(".")[2])(torch)
    for name in torch_private.OPERATOR_MODULES
}


def _table(owner: Any, prefix: str, names: str) -> dict[str, Any]:
    return {f"{prefix}.{name}": getattr(owner, name) for name in names.split()}


# These take numbers, or tensors when a number among their operands varies.
ARITHMETIC = {
    **_table(math, "math", "sqrt exp log sin cos tanh"),
    **_table(operator, "operator", "neg lt le gt ge eq ne add sub mul truediv floordiv mod pow and_ or_ xor"),
    **_table(operator, "operator", "lshift rshift iadd isub imul itruediv ifloordiv imod ipow iand ior ixor"),
    **_table(operator, "operator", "ilshift irshift"),
    **{f"python.{function.__name__}": function for function in (abs, bool, float, int)},
}
_FUNCTIONS = {
    **ARITHMETIC,
    **_table(ir, "jitspec", "expect literal constant data_of"),
    **_table(operator, "operator", "getitem setitem is_"),
    **_table(torch, "torch", "Tensor FloatTensor DoubleTensor LongTensor IntTensor BoolTensor"),
    "python.slice": slice,
    "jitspec.expect_overlaps": expect_overlaps,
}
ARITY: dict[Any, int] = {op: 2 if name.startswith("operator.") else 1 for name, op in ARITHMETIC.items()}
ARITY |= {
    operator.neg: 1,
    ir.data_of: 1,
    ir.expect: 2,
    operator.is_: 2,
    operator.getitem: 2,
    operator.setitem: 3,
}


def _is_allowed(name: str) -> bool:
    if name in _NAMES or name.removesuffix("_") in _NAMES:
        return True
    packet: Any = (
        getattr(torch.ops.aten, name, None) if name[:1].isalpha() and "backward" not in name else None
    )
    overloads = [getattr(packet, o) for o in packet.overloads()] if hasattr(packet, "overloads") else []
    return any(tag.name in _TAGS for overload in overloads for tag in overload.tags)


def find(name: str) -> Any:
    """The callable that a name in the file stands for."""
    found: Any = _FUNCTIONS.get(name)
    match name.split("."):
        case ["aten", packet, overload] if _is_allowed(packet):
            found = getattr(getattr(torch.ops.aten, packet), overload, None)
            # TorchScript's operators on lists and strings share these names, and are not dispatched.
            found = (
                found
                if isinstance(found, torch_private.Operator) and torch_private.is_dispatched(found)
                else None
            )
        case [owner, function] if owner in _OWNERS and (function in _BINDINGS or _is_allowed(function)):
            found = getattr(_OWNERS[owner], function, None)
    need(callable(found), f"{name} is not among the operators that a saved program may call")
    return found


def name_of(op: Any) -> str:
    """The inverse of `find`."""
    if isinstance(op, torch_private.Operator):
        names = [str(op)]
    else:
        short = getattr(op, "__name__", "")
        names = [name for name, function in _FUNCTIONS.items() if function is op]
        names += [
            f"{prefix}.{short}" for prefix, owner in _OWNERS.items() if getattr(owner, short, None) is op
        ]
    if not names:
        raise ProgramError(f"it calls {getattr(op, '__qualname__', op)}, which needs its Python source")
    find(names[0])
    return names[0]
