"""The operator table: one row for each name. `facts.Op` documents the columns.

A row covers every overload of its name, the in-place variant, and the torch function and Tensor method.
Names that have all their facts in common are written together.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...host import torch_settings as settings
from . import risks
from .facts import AddedTerm, Call, Composite, FloatOperand, Op, Region

aten = torch.ops.aten
ROWS: dict[str, Op] = {}
FAMILIES: list[tuple[str, dict[str, Any]]] = []


def row(names: str, **facts: Any) -> None:
    entry = Op(**facts)
    for name in names.split():
        if name in ROWS:
            raise ValueError(f"{name} already has a row in the operator table. Change that row.")
        ROWS[name] = entry


def on_complex(names: str, **facts: Any) -> None:
    """Add to these rows how they are lowered for complex tensors."""
    for name in names.split():
        ROWS[name] = ROWS.get(name, Op())._replace(**facts)


def family(pattern: str, **facts: Any) -> None:
    """Facts about every operator whose full name, such as "aten.view.dtype", has a match for `pattern`."""
    FAMILIES.append((pattern, facts))


# Families. Torch has dozens of each, and adds more. A false match only costs a guard.

family("conv|pool|norm|sample|pad|shuffle", follows_format=True)
family(r"as_strided_|view\.dtype", reads_strides=True)
family(r"\blstm_cell\b|\bgru_cell\b|\brnn_tanh_cell\b|\brnn_relu_cell\b", derives="cell")
family(r"\b_?upsample_", derives="upsample")
family(r"^aten\.mul_\.Scalar$", native="pointwise.lower_mul_by_rounded")  # as `_foreach_mul_` calls it
family(r"^aten\.\w+_like\.|^aten\.new_", differentiable=False)
family("dropout", is_dropout=True)
family("empty|resize", kernel_settings=(settings.DETERMINISTIC, settings.FILLS_EMPTY))
family("sparse", decomposition_settings=settings.SPARSE_CHECKS)
family("scaled_dot_product|safe_softmax", decomposition_settings=settings.ATTENTION)
family(
    "multi_head_attention|transformer_encoder",
    kernel_settings=settings.ATTENTION,
    rounding_settings=(settings.MATMUL_PRECISION,),
)
family(r"mm\b|mm_|mv\b|dot", rounding_settings=(settings.MATMUL_PRECISION,))
family(
    "conv",
    kernel_settings=settings.MKLDNN,
    rounding_settings=(settings.MATMUL_PRECISION, settings.CONV_PRECISION),
)
family(
    "lstm|gru|rnn",
    kernel_settings=settings.MKLDNN,
    rounding_settings=(settings.MATMUL_PRECISION, settings.RNN_PRECISION),
)
family("mkldnn", kernel_settings=settings.MKLDNN)

# Views

row("chunk", saved=True, load_check="check_pieces")
row("detach", shape="views.alias", bindings={aten.detach.default: Tensor.detach}, saved=True)
row("expand", shape="views.expand", bindings={aten.expand.default: Tensor.expand}, saved=True)
row("is_set_to view_as_complex_copy", reads_strides=True)
row("lift_fresh", shape="views.alias")
row("_reshape_alias", shape="views.as_strided")
row("permute", shape="views.permute", bindings={aten.permute.default: torch.permute}, saved=True)
row("select", shape="views.select", bindings={aten.select.int: torch.select}, saved=True)
row(
    "split",
    shape="views.split",
    bindings={aten.split.Tensor: torch.split},
    saved=True,
    load_check="check_pieces",
)
row("squeeze", in_place_is_view=True, shape="views.squeeze", saved=True)
row("t", in_place_is_view=True, shape="views.transpose", bindings={aten.t.default: torch.t}, saved=True)
row("tensor_split", call=Call.READS_OPTIONS, saved=True, load_check="check_pieces")
row(
    "transpose",
    in_place_is_view=True,
    shape="views.transpose",
    bindings={aten.transpose.int: torch.transpose},
    saved=True,
)
row(
    "unbind",
    shape="views.unbind",
    bindings={aten.unbind.int: torch.unbind},
    saved=True,
    load_check="check_pieces",
)
row("unsafe_split", risks=risks.never, shape="views.split", saved=True, load_check="check_pieces")
row("unsafe_split_with_sizes", risks=risks.never, shape="views.split_with_sizes", saved=True)
row("_unsafe_view", risks=risks.never, shape="views.view", saved=True)
row(
    "unsqueeze",
    in_place_is_view=True,
    shape="views.unsqueeze",
    bindings={aten.unsqueeze.default: torch.unsqueeze},
    saved=True,
)
row("view", shape="views.view", bindings={aten.view.default: Tensor.view}, saved=True)
row("view_as_complex", reads_strides=True, shape="views.view_as_complex", saved=True)
row("alias _conj _neg_view", shape="views.alias", saved=True)
row("as_strided", shape="views.as_strided", saved=True)
row("diagonal", shape="views.diagonal", saved=True)
row("slice", shape="views.slice_dim", saved=True)
row("split_with_sizes", shape="views.split_with_sizes", saved=True)
row("unfold", shape="views.unfold", saved=True)
row("view_as_real", shape="views.view_as_real", saved=True)
row("broadcast_to flatten movedim narrow reshape unflatten", saved=True)

# Factories

row("arange", shape="factories.arange", native="movement.lower_arange", saved=True)
row("empty", uninitialised=True, shape="factories.of_shape", native="movement.lower_empty", saved=True)
row(
    "empty_strided",
    uninitialised=True,
    shape="factories.empty_strided",
    native="movement.lower_empty",
    saved=True,
)
row(
    "_empty_affine_quantized _empty_per_channel_affine_quantized empty_permuted empty_quantized",
    uninitialised=True,
)
row(
    "empty_like",
    risks=risks.never,
    uninitialised=True,
    shape="elementwise.like",
    native="movement.lower_empty",
    saved=True,
)
row("eye", shape="factories.eye", native="movement.lower_eye", saved=True)
row(
    "fill",
    floats=FloatOperand.MUST_FIT,
    risks=risks.never,
    overwrites=True,
    shape="elementwise.like",
    native="movement.lower_full",
    saved=True,
)
row(
    "full",
    floats=FloatOperand.MUST_FIT,
    is_fill=True,
    shape="factories.of_shape",
    native="movement.lower_full",
    saved=True,
)
row(
    "full_like",
    floats=FloatOperand.MUST_FIT,
    risks=risks.never,
    shape="elementwise.like",
    native="movement.lower_full",
    saved=True,
)
row(
    "new_empty",
    call=Call.LIKE,
    risks=risks.never,
    uninitialised=True,
    shape="factories.new",
    native="movement.lower_empty",
    saved=True,
)
row(
    "new_empty_strided",
    call=Call.LIKE,
    uninitialised=True,
    shape="factories.new_empty_strided",
    native="movement.lower_empty",
    saved=True,
)
row(
    "new_full",
    call=Call.LIKE,
    risks=risks.never,
    shape="factories.new",
    native="movement.lower_new_full",
    saved=True,
)
row(
    "new_ones",
    call=Call.LIKE,
    risks=risks.never,
    shape="factories.new",
    native="movement.lower_ones",
    saved=True,
)
row(
    "new_zeros",
    call=Call.LIKE,
    risks=risks.never,
    shape="factories.new",
    native="movement.lower_zeros",
    saved=True,
)
row("ones", is_fill=True, shape="factories.of_shape", native="movement.lower_ones", saved=True)
row("ones_like", risks=risks.never, shape="elementwise.like", native="movement.lower_ones", saved=True)
row(
    "scalar_tensor",
    floats=FloatOperand.MUST_FIT,
    is_fill=True,
    shape="factories.scalar",
    native="movement.lower_scalar_tensor",
    saved=True,
)
row(
    "zero",
    risks=risks.never,
    overwrites=True,
    shape="elementwise.like",
    native="movement.lower_zeros",
    saved=True,
)
row("zeros", is_fill=True, shape="factories.of_shape", native="movement.lower_zeros", saved=True)
row("zeros_like", risks=risks.never, shape="elementwise.like", native="movement.lower_zeros", saved=True)
row(
    "bartlett_window blackman_window fft_fftfreq hamming_window hann_window kaiser_window",
    shape="factories.vector",
    saved=True,
)
row("fft_rfftfreq", shape="factories.rfftfreq", saved=True)
row("linspace logspace", shape="factories.linspace", saved=True)
row("tril_indices triu_indices", saved=True)

# Copies, joins and padding

row(
    "cat",
    risks=risks.never,
    follows_format=True,
    shape="movement.cat",
    native="movement.lower_cat",
    bindings={aten.cat.default: torch.cat},
    saved=True,
)
row(
    "clone",
    risks=risks.never,
    native="movement.lower_clone",
    bindings={aten.clone.default: torch.clone},
    saved=True,
)
row(
    "constant_pad_nd",
    risks=risks.never,
    shape="movement.constant_pad",
    native="movement.lower_constant_pad",
    saved=True,
)
row(
    "copy",
    risks=risks.never,
    overwrites=True,
    shape="elementwise.like_first",
    native="movement.lower_copy",
    saved=True,
)
row("flip", risks=risks.never, shape="elementwise.like", native="movement.lower_flip", saved=True)
row("lift_fresh_copy", shape="elementwise.like", native="movement.lower_clone")
row("_pack_padded_sequence", shape="movement.pack_padded", saved=True, is_ragged=True)
row("_pad_packed_sequence", call=Call.READS_TENSORS, saved=True)
row("pixel_shuffle", shape="movement.pixel_shuffle", native="movement.lower_pixel_shuffle", saved=True)
row(
    "reflection_pad1d reflection_pad2d reflection_pad3d",
    shape="movement.reflection_pad",
    native="movement.lower_reflection_pad",
    saved=True,
)
row("repeat", risks=risks.never, shape="movement.repeat", native="movement.lower_repeat", saved=True)
row(
    "replication_pad1d replication_pad2d replication_pad3d",
    shape="movement.pad",
    native="movement.lower_replication_pad",
    saved=True,
)
row(
    "roll",
    risks=risks.never,
    follows_format=True,
    shape="movement.roll",
    native="movement.lower_roll",
    saved=True,
)
row("select_backward", shape="movement.select_backward", native="movement.lower_select_backward")
row("slice_backward", shape="movement.slice_backward", native="movement.lower_slice_backward")
row("diagonal_backward", shape="movement.diagonal_backward", native="movement.lower_diagonal_backward")
row(
    "unfold_backward",
    shape="movement.unfold_backward",
    native="movement.lower_unfold_backward",
    saved=True,
    saved_since=2,
    load_check="check_overlap_add",
)
row(
    "replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward",
    shape="movement.pad_backward",
)
row(
    "reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward",
    shape="movement.reflection_pad_backward",
    native="movement.lower_reflection_pad_backward",
)
row(
    "stack",
    risks=risks.never,
    shape="movement.stack",
    native="movement.lower_stack",
    bindings={aten.stack.default: torch.stack},
    saved=True,
)
row("_to_copy", risks=risks.never, shape="elementwise.like", native="movement.lower_clone", saved=True)
row("tril", risks=risks.never, shape="elementwise.like", native="movement.lower_tril", saved=True)
row("triu", risks=risks.never, shape="elementwise.like", native="movement.lower_triu", saved=True)
row("channel_shuffle", shape="movement.channel_shuffle", saved=True)
row("col2im", shape="windows.col2im", saved=True)
row("diag_embed", shape="movement.diag_embed", native="movement.lower_diag_embed", saved=True)
row("diagonal_copy", shape="movement.diagonal_copy", saved=True)
row("diagonal_scatter", shape="movement.diagonal_scatter", saved=True)
row("im2col", shape="windows.im2col", saved=True)
row("pixel_unshuffle", shape="movement.pixel_unshuffle", saved=True)
row("repeat_interleave", shape="indexing.repeat_interleave", saved=True)
row("select_scatter", shape="movement.select_scatter", saved=True)
row("slice_scatter", shape="movement.slice_scatter", saved=True)
row("block_diag narrow_copy pad rot90 tile", saved=True)

# Indexing

row("embedding", shape="indexing.embedding", native="indexing.lower_embedding", saved=True)
row("_embedding_bag _embedding_bag_forward_only", shape="indexing.embedding_bag", saved=True, is_ragged=True)
row(
    "embedding_dense_backward",
    shape="indexing.embedding_backward",
    native="indexing.lower_embedding_backward",
)
row("embedding_renorm", writes_only=Region.ROWS, shape="elementwise.like", saved=True)
row(
    "gather",
    shape="indexing.gather",
    native="indexing.lower_gather",
    bindings={aten.gather.default: torch.gather},
    saved=True,
)
row("index", risks=risks.index, shape="indexing.index", native="indexing.lower_index", saved=True)
row(
    "index_add",
    risks=risks.fixed_shapes,
    writes_only=Region.SLICES,
    shape="indexing.index_write",
    native="indexing.lower_index_add",
    saved=True,
)
row(
    "index_copy",
    risks=risks.fixed_shapes,
    writes_only=Region.SLICES,
    shape="indexing.index_write",
    native="indexing.lower_index_copy",
    saved=True,
)
row("index_fill", writes_only=Region.SLICES, shape="elementwise.like", saved=True)
row("index_reduce", writes_only=Region.SLICES, shape="indexing.index_write", saved=True)
row(
    "index_put _index_put_impl",
    writes_only=Region.INDICES,
    kernel_settings=settings.DETERMINISM,
    shape="indexing.index_put",
    native="indexing.lower_index_put",
    saved=True,
)
row("index_select", shape="indexing.index_select", native="indexing.lower_index_select", saved=True)
row(
    "masked_fill",
    risks=risks.masked_fill,
    writes_only=Region.MASKED,
    overwrites=True,
    shape="elementwise.broadcast",
    native="pointwise.lower_masked_fill",
    saved=True,
)
row("masked_scatter", writes_only=Region.MASKED, shape="indexing.masked_scatter", saved=True)
row(
    "one_hot",
    call=Call.READS_TENSORS,
    composite=Composite.ONE_NODE,
    shape="indexing.one_hot",
    native="indexing.lower_one_hot",
    saved=True,
)
row("put", writes_only=Region.FLAT, kernel_settings=settings.DETERMINISM, shape="indexing.put", saved=True)
row(
    "scatter",
    writes_only=Region.GATHERED,
    shape="indexing.scatter",
    native="indexing.lower_scatter",
    bindings={aten.scatter.src: torch.scatter},
    saved=True,
)
row(
    "scatter_add",
    writes_only=Region.GATHERED,
    shape="indexing.scatter",
    native="indexing.lower_scatter_add",
    bindings={aten.scatter_add.default: torch.scatter_add},
    saved=True,
)
row("scatter_reduce", writes_only=Region.GATHERED, shape="indexing.scatter", saved=True)
row("_unsafe_index_put", kernel_settings=settings.DETERMINISM, shape="indexing.index_put")
row("_unsafe_masked_index_put_accumulate", kernel_settings=settings.DETERMINISM)
row("where", risks=risks.never, native="pointwise.lower_where", saved=True)
row("bincount", shape="indexing.bincount", saved=True)
row(
    "bucketize",
    risks=risks.fixed_shapes,
    shape="indexing.bucketize",
    native="sorting.lower_bucketize",
    saved=True,
)
row("histc", shape="indexing.histc", saved=True)
row("isin", shape="indexing.isin", saved=True)
row("masked_select", shape="indexing.masked_select", saved=True)
row("nonzero", shape="indexing.nonzero", saved=True)
row("nonzero_static", shape="indexing.nonzero_static", saved=True)
row(
    "searchsorted",
    risks=risks.fixed_shapes,
    shape="indexing.searchsorted",
    native="sorting.lower_searchsorted",
    saved=True,
)
row("take", shape="indexing.take", saved=True)
row("_unique _unique2", shape="indexing.unique", saved=True)
row("unique_consecutive", shape="indexing.unique_consecutive", saved=True)
row("unique_dim", shape="indexing.unique_dim", saved=True)
row("_unsafe_index", shape="indexing.index", saved=True)

# Reductions and sorting

row("all", shape="reductions.reduce_truth", native="reductions.lower_all", saved=True)
row("allclose equal", saved=True, compares=True)
row("amax", shape="reductions.reduce", native="reductions.lower_amax", saved=True)
row("amin", shape="reductions.reduce", native="reductions.lower_amin", saved=True)
row("any", shape="reductions.reduce_truth", native="reductions.lower_any", saved=True)
row("argmax", shape="reductions.reduce", native="reductions.lower_argmax", saved=True)
row("argmin", shape="reductions.reduce", native="reductions.lower_argmin", saved=True)
row("cumprod", shape="elementwise.like", native="reductions.lower_cumprod", saved=True)
row("cumsum", risks=risks.never, shape="elementwise.like", native="reductions.lower_cumsum", saved=True)
row("_is_all_true", risks=risks.never, shape="factories.scalar", native="reductions.lower_all", saved=True)
row("_is_any_true", risks=risks.never, shape="factories.scalar", native="reductions.lower_any", saved=True)
row("linalg_vector_norm", shape="reductions.norm", native="reductions.lower_vector_norm", saved=True)
row("_local_scalar_dense", risks=risks.never, shape="elementwise.no_tensor", saved=True)
row("sort", risks=risks.never, shape="elementwise.like_twice", native="sorting.lower_sort", saved=True)
row("topk", risks=risks.never, shape="reductions.topk", native="sorting.lower_topk", saved=True)
row("logsumexp", shape="reductions.reduce", native="reductions.lower_logsumexp", saved=True)
row("max", shape="reductions.extremum", native="reductions.lower_max", saved=True)
row("mean", shape="reductions.reduce", native="reductions.lower_mean", saved=True)
row("min", shape="reductions.extremum", native="reductions.lower_min", saved=True)
row("prod", shape="reductions.reduce", native="reductions.lower_prod", saved=True)
row("quantile", composite=Composite.QUANTILE, saved=True)
row("std", shape="reductions.variance", native="reductions.lower_std", saved=True)
row("std_mean", shape="reductions.variance_and_mean", native="reductions.lower_std", saved=True)
row("sum", shape="reductions.reduce", native="reductions.lower_sum", saved=True)
row("var", shape="reductions.variance", native="reductions.lower_var", saved=True)
row("var_mean", shape="reductions.variance_and_mean", native="reductions.lower_var", saved=True)
row("aminmax mode", shape="reductions.reduce_twice", saved=True)
row("_assert_async", risks=risks.fixed_shapes, shape="elementwise.no_tensor", saved=True)
row("_assert_tensor_metadata", shape="elementwise.assert_metadata", saved=True)
row("count_nonzero nansum", shape="reductions.reduce", saved=True)
row("cummax cummin", shape="elementwise.like_twice", saved=True)
row("dist", shape="reductions.dist", saved=True)
row("kthvalue", shape="reductions.kthvalue", saved=True)
row("logcumsumexp renorm", shape="elementwise.like", saved=True)
row("median", risks=risks.never, shape="reductions.extremum", native="sorting.lower_median", saved=True)
row("nanmedian", shape="reductions.extremum", saved=True)
row("norm", shape="reductions.norm", native="reductions.lower_norm", saved=True)
row("trace", shape="factories.scalar", native="movement.lower_trace", saved=True)

# Matmuls, linear algebra and FFTs

row(
    "addmm",
    risks=risks.never,
    shape="products.addmm",
    native="products.lower_addmm",
    bindings={aten.addmm.default: torch.addmm},
    saved=True,
)
row("addmv", shape="products.addmv", native="products.lower_addmv", saved=True)
row("baddbmm", risks=risks.never, shape="products.addmm", native="products.lower_addmm", saved=True)
row(
    "bmm",
    risks=risks.never,
    shape="products.mm",
    native="products.lower_mm",
    bindings={aten.bmm.default: torch.bmm},
    saved=True,
)
row("dot vdot", shape="products.mv", native="products.lower_dot", saved=True)
row(
    "linalg_cond linalg_eigvals linalg_eigvalsh linalg_matrix_rank linalg_svdvals",
    composite=Composite.SPECTRUM,
    saved=True,
    saved_since=2,
)
row("linalg_cross", shape="products.cross", native="products.lower_cross", saved=True)
row("_grouped_mm", shape="products.grouped_mm")
row(
    "mm",
    risks=risks.never,
    shape="products.mm",
    native="products.lower_mm",
    bindings={aten.mm.default: torch.mm},
    saved=True,
)
row("mv", shape="products.mv", native="products.lower_mv", saved=True)
row("nanquantile", composite=Composite.QUANTILE, saved=True, saved_since=2)
row("addbmm", shape="products.addbmm", saved=True)
row("_addmm_activation", shape="products.addmm", saved=True)
row("addr", shape="products.addr", saved=True)
row("_cdist_backward", shape="products.distances_backward", native="distances.lower_cdist_backward")
row("_cdist_forward", shape="products.distances", native="distances.lower_cdist", saved=True)
row("_euclidean_dist", shape="products.distances", native="distances.lower_euclidean", saved=True)
row("_fft_c2c", risks=risks.declines, shape="products.fft_c2c", saved=True)
row("_conj_physical", shape="elementwise.like", saved=True)
row("_fft_c2r", risks=risks.declines, shape="products.fft_c2r", saved=True)
row("_fft_r2c", risks=risks.declines, shape="products.fft_r2c", saved=True)
row("istft", derives="istft", only_checks=True)
row("stft", derives="stft")
row("_int_mm", shape="products.mm", saved=True)
row("_trilinear", shape="products.trilinear", saved=True)
row("cholesky_inverse", shape="linalg.like_matrix", native="linalg.lower_cholesky_inverse", saved=True)
row("cholesky_solve", shape="linalg.cholesky_solve", native="linalg.lower_cholesky_solve", saved=True)
row("linalg_cholesky_ex", shape="linalg.with_info", native="linalg.lower_cholesky", saved=True)
row("_linalg_det", shape="linalg.det", native="linalg.lower_det", saved=True)
row("linalg_inv_ex", shape="linalg.with_info", native="linalg.lower_inv", saved=True)
row("linalg_lu_factor_ex", shape="linalg.lu_factor", native="linalg.lower_lu_factor", saved=True)
row(
    "linalg_lu_solve",
    risks=risks.fixed_shapes,
    takes_pivots=True,
    shape="linalg.lu_solve",
    native="linalg.lower_lu_solve",
    saved=True,
)
row("_linalg_slogdet", shape="linalg.slogdet", native="linalg.lower_slogdet", saved=True)
row("_linalg_solve_ex", shape="linalg.solve", native="linalg.lower_solve", saved=True)
row(
    "linalg_solve_triangular",
    shape="linalg.solve_triangular",
    native="linalg.lower_solve_triangular",
    saved=True,
)
row(
    "lu_unpack",
    risks=risks.fixed_shapes,
    takes_pivots=True,
    shape="linalg.lu_unpack",
    native="linalg.lower_lu_unpack",
    saved=True,
)
row("_linalg_check_errors", risks=risks.fixed_shapes, shape="elementwise.no_tensor", saved=True)
row(
    """cholesky corrcoef cov geqrf histogram linalg_eig _linalg_eigh linalg_householder_product linalg_lstsq
    linalg_lu linalg_matrix_exp linalg_pinv linalg_qr _linalg_svd ormqr _pdist_forward triangular_solve""",
    saved=True,
)

# Elementwise operators, activations and softmax

row("abs", native="pointwise.lower_abs", bindings={aten.abs.default: torch.abs}, saved=True)
row("acos", native="pointwise.lower_acos")
row("acosh", native="pointwise.lower_acosh")
row(
    "add",
    floats=FloatOperand.ANY,
    native="pointwise.lower_add",
    bindings={aten.add.Tensor: torch.add, aten.add_.Tensor: Tensor.add_},
)
row("addcdiv", floats=FloatOperand.MUST_FIT, native="pointwise.lower_addcdiv")
row("addcmul", floats=FloatOperand.MUST_FIT, native="pointwise.lower_addcmul")
row("asin", native="pointwise.lower_asin")
row("asinh", native="pointwise.lower_asinh")
row("atan", native="pointwise.lower_atan")
row("atan2", native="pointwise.lower_atan2")
row("atanh", native="pointwise.lower_atanh")
row("bitwise_and", native="pointwise.lower_bitwise_and")
row("bitwise_left_shift", native="pointwise.lower_bitwise_left_shift")
row("bitwise_not", native="pointwise.lower_bitwise_not")
row("bitwise_or", native="pointwise.lower_bitwise_or")
row("bitwise_right_shift", native="pointwise.lower_bitwise_right_shift")
row("bitwise_xor", native="pointwise.lower_bitwise_xor")
row("ceil", native="pointwise.lower_ceil")
row("celu", native="pointwise.lower_celu", saved=True)
row("clamp", floats=FloatOperand.MUST_FIT, native="pointwise.lower_clamp", saved=True)
row("hardtanh", native="pointwise.lower_clamp", saved=True)
row("clamp_max", floats=FloatOperand.MUST_FIT, native="pointwise.lower_clamp_max")
row("clamp_min", floats=FloatOperand.MUST_FIT, native="pointwise.lower_clamp")
row("copysign", native="pointwise.lower_copysign")
row("cos", native="pointwise.lower_cos", bindings={aten.cos.default: torch.cos})
row("cosh", risks=risks.declines, native="pointwise.lower_cosh")
row("deg2rad", native="pointwise.lower_deg2rad")
row(
    "div",
    floats=FloatOperand.ANY,
    risks=risks.division,
    native="pointwise.lower_div",
    bindings={aten.div.Tensor: torch.div},
)
row("elu", native="pointwise.lower_elu", saved=True)
row("elu_backward", shape="elementwise.broadcast", native="pointwise.lower_elu_backward")
row("eq", floats=FloatOperand.ANY, native="pointwise.lower_eq")
row("erf", native="pointwise.lower_erf")
row("erfc", native="pointwise.lower_erfc")
row("exp", native="pointwise.lower_exp", bindings={aten.exp.default: torch.exp})
row("exp2", native="pointwise.lower_exp2")
row("expm1", native="pointwise.lower_expm1")
row("floor", native="pointwise.lower_floor")
row(
    "floor_divide",
    risks=risks.division,
    shape="elementwise.broadcast",
    native="pointwise.lower_floor_divide",
    saved=True,
)
row("fmax", native="pointwise.lower_fmax")
row("fmin", native="pointwise.lower_fmin")
row("fmod", risks=risks.declines, native="pointwise.lower_fmod")
row("frac", native="pointwise.lower_frac")
row("ge", floats=FloatOperand.ANY, native="pointwise.lower_ge")
row("gelu", kernel_settings=(settings.MKLDNN_ENABLED,), native="pointwise.lower_gelu", saved=True)
row("gelu_backward", native="pointwise.lower_gelu_backward")
row("glu", shape="elementwise.glu", native="pointwise.lower_glu", saved=True)
row("gt", floats=FloatOperand.ANY, native="pointwise.lower_gt")
row("hardshrink", native="pointwise.lower_hardshrink", saved=True)
row("hardsigmoid", native="pointwise.lower_hardsigmoid", saved=True)
row("hardswish", risks=risks.never, shape="elementwise.like", native="pointwise.lower_hardswish", saved=True)
row("hardtanh_backward", shape="elementwise.broadcast", native="pointwise.lower_hardtanh_backward")
row("hypot", native="pointwise.lower_hypot")
row("isinf", native="pointwise.lower_isinf")
row("isnan", native="pointwise.lower_isnan")
row("isneginf", native="pointwise.lower_isneginf")
row("isposinf", native="pointwise.lower_isposinf")
row("le", floats=FloatOperand.ANY, native="pointwise.lower_le")
row("leaky_relu", native="pointwise.lower_leaky_relu", saved=True)
row("leaky_relu_backward", shape="elementwise.broadcast", native="pointwise.lower_leaky_relu_backward")
row("lerp", floats=FloatOperand.MUST_FIT, native="pointwise.lower_lerp")
row("log", native="pointwise.lower_log", bindings={aten.log.default: torch.log})
row("log10", native="pointwise.lower_log10")
row("log1p", native="pointwise.lower_log1p")
row("log2", native="pointwise.lower_log2")
row("log_sigmoid_forward", shape="elementwise.like_twice", native="pointwise.lower_log_sigmoid", saved=True)
row("_log_softmax", shape="elementwise.like", native="normalization.lower_log_softmax", saved=True)
row(
    "_log_softmax_backward_data",
    shape="elementwise.like_all",
    native="normalization.lower_log_softmax_backward",
)
row("logical_and", native="pointwise.lower_logical_and")
row("logical_not", native="pointwise.lower_logical_not")
row("logical_or", native="pointwise.lower_logical_or")
row("logical_xor", native="pointwise.lower_logical_xor")
row("__lshift__", native="pointwise.lower_bitwise_left_shift", saved=True)
row("lt", floats=FloatOperand.ANY, native="pointwise.lower_lt")
row("maximum", native="pointwise.lower_maximum")
row("minimum", native="pointwise.lower_minimum")
row("mish", risks=risks.never, native="pointwise.lower_mish", saved=True)
row(
    "mul",
    floats=FloatOperand.ANY,
    native="pointwise.lower_mul",
    bindings={aten.mul.Tensor: torch.mul, aten.mul_.Tensor: Tensor.mul_},
)
row("nan_to_num", native="pointwise.lower_nan_to_num")
row("ne", floats=FloatOperand.ANY, native="pointwise.lower_ne")
row("neg", native="pointwise.lower_neg", bindings={aten.neg.default: torch.neg})
row("pow", floats=FloatOperand.MUST_FIT, risks=risks.division, native="pointwise.lower_pow")
row(
    "_prelu_kernel",
    risks=risks.never,
    shape="elementwise.broadcast",
    native="pointwise.lower_leaky_relu",
    saved=True,
)
row("_prelu_kernel_backward", shape="elementwise.broadcast_twice", native="pointwise.lower_prelu_backward")
row("rad2deg", native="pointwise.lower_rad2deg")
row("reciprocal", native="pointwise.lower_reciprocal")
row(
    "relu",
    native="pointwise.lower_relu",
    bindings={aten.relu.default: torch.relu, aten.relu_.default: Tensor.relu_},
)
row("remainder", risks=risks.declines, native="pointwise.lower_remainder")
row("round", native="pointwise.lower_round")
row("rrelu_with_noise", shape="elementwise.like_all", native="pointwise.lower_rrelu", saved=True)
row("rrelu_with_noise_backward", shape="elementwise.like_all", native="pointwise.lower_rrelu_backward")
row("__rshift__", native="pointwise.lower_bitwise_right_shift", saved=True)
row("rsqrt", native="pointwise.lower_rsqrt", bindings={aten.rsqrt.default: torch.rsqrt})
row("rsub", floats=FloatOperand.ANY, shape="elementwise.broadcast", native="pointwise.lower_rsub", saved=True)
row(
    "_safe_softmax",
    risks=risks.never,
    shape="elementwise.like",
    native="normalization.lower_safe_softmax",
    saved=True,
)
row("sgn sign", native="pointwise.lower_sign")
row(
    "sigmoid",
    native="pointwise.lower_sigmoid",
    bindings={aten.sigmoid.default: torch.sigmoid, aten.sigmoid_.default: Tensor.sigmoid_},
)
row("sigmoid_backward", native="pointwise.lower_sigmoid_backward")
row("silu", native="pointwise.lower_silu", saved=True)
row("silu_backward", native="pointwise.lower_silu_backward")
row("sin", native="pointwise.lower_sin", bindings={aten.sin.default: torch.sin})
row("sinh", risks=risks.declines, native="pointwise.lower_sinh")
row("_softmax", shape="elementwise.like", native="normalization.lower_softmax", saved=True)
row("_softmax_backward_data", shape="elementwise.like_all", native="normalization.lower_softmax_backward")
row("softplus", risks=risks.never, native="pointwise.lower_softplus", saved=True)
row("softplus_backward", shape="elementwise.broadcast", native="pointwise.lower_softplus_backward")
row("softshrink", native="pointwise.lower_softshrink", saved=True)
row("sqrt", native="pointwise.lower_sqrt", bindings={aten.sqrt.default: torch.sqrt})
row("sub", floats=FloatOperand.ANY, native="pointwise.lower_sub", bindings={aten.sub.Tensor: torch.sub})
row("tan", native="pointwise.lower_tan")
row(
    "tanh",
    native="pointwise.lower_tanh",
    bindings={aten.tanh.default: torch.tanh, aten.tanh_.default: Tensor.tanh_},
)
row("tanh_backward", native="pointwise.lower_tanh_backward")
row("threshold", native="pointwise.lower_threshold", saved=True)
row("threshold_backward", native="pointwise.lower_threshold_backward")
row("trunc", native="pointwise.lower_trunc")
row("xlogy", native="pointwise.lower_xlogy")
row("glu_backward", shape="elementwise.glu_backward")
row("hardshrink_backward", shape="elementwise.broadcast")
row("log_sigmoid_backward", shape="elementwise.like_all", native="pointwise.lower_log_sigmoid_backward")
row("hardswish_backward mish_backward softshrink_backward", shape="elementwise.broadcast")
row("complex __ilshift__ __irshift__ polar", shape="elementwise.broadcast", saved=True)
row("_masked_softmax", shape="layers.masked_softmax", saved=True)
row("conj_physical heaviside log_softmax softmax", saved=True)

# Layers

row("_adaptive_avg_pool2d", shape="windows.resample", native="windows.lower_adaptive_avg_pool", saved=True)
row(
    "_adaptive_avg_pool2d_backward",
    shape="windows.adaptive_pool_backward",
    native="windows.lower_adaptive_avg_pool_backward",
)
row(
    "adaptive_max_pool2d",
    shape="windows.adaptive_max_pool",
    native="windows.lower_adaptive_max_pool",
    saved=True,
)
row(
    "adaptive_max_pool2d_backward",
    risks=risks.fixed_shapes,
    shape="windows.adaptive_pool_backward",
    native="windows.lower_adaptive_max_pool_backward",
)
row("avg_pool2d", shape="windows.avg_pool2d", native="windows.lower_avg_pool", saved=True)
row("avg_pool2d_backward", shape="windows.avg_pool2d_backward", native="windows.lower_avg_pool_backward")
row("avg_pool3d_backward", shape="windows.avg_pool3d_backward")
row("batch_norm_update_stats cudnn_batch_norm miopen_batch_norm", writes_statistics=True)
row(
    "convolution",
    risks=risks.declines,
    shape="windows.convolution",
    native="convolution.lower_convolution",
    bindings={aten.convolution.default: torch.convolution},
    saved=True,
    load_check="check_convolution",
)
row(
    "convolution_backward",
    risks=risks.declines,
    shape="windows.convolution_backward",
    native="convolution.lower_convolution_backward",
)
row(
    "gru",
    composite=Composite.ONE_NODE,
    gates=3,
    shape="layers.recurrent",
    native="recurrent.lower_gru",
    saved=True,
    load_check="check_recurrent",
)
row("linear", added_term=AddedTerm.BIAS)
row(
    "lstm",
    composite=Composite.ONE_NODE,
    gates=4,
    shape="layers.recurrent",
    native="recurrent.lower_lstm",
    saved=True,
    load_check="check_recurrent",
)
row(
    "max_pool1d",
    composite=Composite.ONE_NODE,
    shape="windows.max_pool1d",
    native="windows.lower_max_pool1d",
    saved=True,
)
row(
    "max_pool2d_with_indices",
    risks=risks.never,
    shape="windows.max_pool2d",
    native="windows.lower_max_pool",
    saved=True,
)
row(
    "max_pool2d_with_indices_backward",
    shape="windows.max_pool2d_backward",
    native="windows.lower_max_pool_backward",
)
row("max_pool3d_with_indices_backward", shape="windows.max_pool3d_backward")
row("max_unpool2d max_unpool3d", kernel_settings=settings.DETERMINISM, saved=True)
row(
    "native_batch_norm",
    risks=risks.never,
    writes_statistics=True,
    shape="layers.batch_norm",
    native="normalization.lower_batch_norm",
    saved=True,
    load_check="check_batch_norm",
)
row(
    "native_batch_norm_backward",
    shape="layers.batch_norm_backward",
    native="normalization.lower_batch_norm_backward",
)
row(
    "_native_batch_norm_legit _native_batch_norm_legit_no_training",
    shape="layers.batch_norm",
    saved=True,
    load_check="check_batch_norm",
)
row("native_group_norm", shape="layers.group_norm", native="normalization.lower_group_norm", saved=True)
row("native_group_norm_backward", shape="layers.group_norm_backward")
row(
    "native_layer_norm",
    shape="layers.layer_norm",
    native="normalization.lower_layer_norm",
    bindings={aten.native_layer_norm.default: torch.native_layer_norm},
    saved=True,
)
row(
    "native_layer_norm_backward",
    shape="layers.layer_norm_backward",
    native="normalization.lower_layer_norm_backward",
)
row(
    "_native_multi_head_attention",
    shape="layers.multi_head_attention",
    native="attention.lower_multi_head_attention",
    saved=True,
)
row(
    "rnn_relu",
    composite=Composite.ONE_NODE,
    gates=1,
    shape="layers.recurrent",
    native="recurrent.lower_rnn_relu",
    saved=True,
    load_check="check_recurrent",
)
row("rnn_steps", risks=risks.never, shape="layers.rnn_steps", native="recurrent.lower_rnn_steps")
row(
    "rnn_steps_backward",
    risks=risks.never,
    shape="layers.rnn_steps_backward",
    native="recurrent.lower_rnn_steps_backward",
)
row(
    "rnn_tanh",
    composite=Composite.ONE_NODE,
    gates=1,
    shape="layers.recurrent",
    native="recurrent.lower_rnn_tanh",
    saved=True,
    load_check="check_recurrent",
)
row("scaled_dot_product_attention", added_term=AddedTerm.ATTENTION_MASK, saved=True)
row(
    "_scaled_dot_product_flash_attention_for_cpu",
    risks=risks.declines,
    shape="layers.flash_attention",
    native="attention.lower_flash_attention",
    saved=True,
    load_check="check_attention",
)
row(
    "_scaled_dot_product_flash_attention_for_cpu_backward",
    shape="layers.flash_attention_backward",
    native="attention.lower_flash_attention_backward",
)
row(
    "_transformer_encoder_layer_fwd",
    shape="layers.encoder_layer",
    native="attention.lower_encoder_layer",
    saved=True,
)
row(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
    shape="windows.resample",
    native="resizing.lower_nearest",
    saved=True,
)
row(
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
    shape="windows.resample",
    native="resizing.lower_linear",
    saved=True,
)
row(
    "upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward",
    shape="windows.upsample_backward",
    native="resizing.lower_nearest_backward",
)
row(
    "upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward",
    shape="windows.upsample_backward",
    native="resizing.lower_linear_backward",
)
row(
    """upsample_bicubic2d_backward _upsample_nearest_exact1d_backward
    _upsample_nearest_exact2d_backward _upsample_nearest_exact3d_backward""",
    shape="windows.upsample_backward",
)
row(
    "_weight_norm_interface", shape="layers.weight_norm", native="normalization.lower_weight_norm", saved=True
)
row("_weight_norm_interface_backward", shape="layers.weight_norm_backward")
row(
    """_adaptive_avg_pool3d upsample_bicubic2d _upsample_bicubic2d_aa _upsample_bilinear2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d""",
    shape="windows.resample",
    saved=True,
)
row("adaptive_max_pool3d", shape="windows.adaptive_max_pool", saved=True)
row("avg_pool3d", shape="windows.avg_pool3d", saved=True)
row("grid_sampler_2d grid_sampler_3d", shape="windows.grid_sample", saved=True)
row("grid_sampler_2d_backward grid_sampler_3d_backward", shape="windows.grid_sample_backward")
row("max_pool3d_with_indices", shape="windows.max_pool3d", saved=True)
row("affine_grid_generator layer_norm", saved=True)

# Losses

row("cosine_similarity", writes_without_grad=True)
row("ctc_loss", call=Call.READS_TENSORS, saved=True)
row("huber_loss", shape="losses.distance", native="losses.lower_huber_loss", saved=True)
row("huber_loss_backward", shape="losses.distance_backward", native="losses.lower_huber_loss_backward")
row("mse_loss", shape="losses.distance", native="losses.lower_mse_loss", saved=True)
row("mse_loss_backward", shape="losses.distance_backward", native="losses.lower_mse_loss_backward")
row(
    "nll_loss_backward nll_loss2d_backward",
    risks=risks.fixed_shapes,
    shape="losses.nll_backward",
    native="losses.lower_nll_loss_backward",
)
row(
    "nll_loss_forward nll_loss2d_forward",
    risks=risks.fixed_shapes,
    shape="losses.nll",
    native="losses.lower_nll_loss",
    saved=True,
)
row("smooth_l1_loss", shape="losses.distance", native="losses.lower_smooth_l1_loss", saved=True)
row(
    "smooth_l1_loss_backward", shape="losses.distance_backward", native="losses.lower_smooth_l1_loss_backward"
)
row("binary_cross_entropy", shape="losses.binary", native="losses.lower_binary_cross_entropy", saved=True)
row(
    "binary_cross_entropy_backward",
    shape="losses.binary_backward",
    native="losses.lower_binary_cross_entropy_backward",
)
row(
    "binary_cross_entropy_with_logits",
    shape="losses.binary",
    native="losses.lower_binary_cross_entropy_with_logits",
    saved=True,
)
row("soft_margin_loss", shape="losses.binary", native="losses.lower_soft_margin_loss", saved=True)
row(
    "soft_margin_loss_backward",
    shape="losses.binary_backward",
    native="losses.lower_soft_margin_loss_backward",
)
row(
    "multi_margin_loss",
    risks=risks.fixed_shapes,
    shape="losses.multi_margin",
    native="losses.lower_multi_margin_loss",
    saved=True,
)
row(
    "multi_margin_loss_backward",
    risks=risks.fixed_shapes,
    shape="losses.multi_margin_backward",
    native="losses.lower_multi_margin_loss_backward",
)
row("multilabel_margin_loss_forward", saved=True)

# Complex numbers

on_complex(
    "empty empty_like empty_strided new_empty new_empty_strided new_zeros zero zeros zeros_like", linear_in=()
)
on_complex(
    """cat clone cumsum diag_embed diagonal_backward flip gather index index_select lift_fresh_copy
    reflection_pad1d reflection_pad2d repeat roll scalar_tensor select_backward slice_backward stack sum
    _to_copy tril triu""",
    linear_in=(0,),
)
on_complex("fill full full_like", linear_in=(1,))
on_complex("copy", linear_in=(0, 1))
on_complex("new_full", linear_in=(2,))
on_complex("constant_pad_nd index_put _index_put_impl masked_fill", linear_in=(0, 2))
on_complex("index_copy scatter_add", linear_in=(0, 3))
on_complex("where", linear_in=(1, 2))
on_complex("new_ones ones ones_like", native_complex="complexes.lower_ones")
on_complex("bmm", native_complex="complexes.lower_mm")
on_complex("baddbmm", native_complex="complexes.lower_addmm")
on_complex("_conj_physical", native_complex="complexes.lower_conj_physical")
for (
    _name
) in "abs add addmm angle complex div eq exp mean mm mul mv ne neg polar pow reciprocal rsub sgn sub".split():
    on_complex(_name, native_complex=f"complexes.lower_{_name}")
for _name in ("c2c", "c2r", "r2c"):
    on_complex(f"_fft_{_name}", native_complex=f"fourier.lower_{_name}", stores_pairs=True)

# Random numbers

row("bernoulli", risks=risks.distribution, shape="elementwise.like_first", saved=True)
row("exponential", risks=risks.distribution, shape="elementwise.like", saved=True)
row("normal", risks=risks.distribution, shape="factories.normal", saved=True)
row("rand_like", risks=risks.never, filled_by=aten.uniform_.default, shape="elementwise.like", saved=True)
row("randn_like", risks=risks.never, filled_by=aten.normal_.default, shape="elementwise.like", saved=True)
row("uniform", risks=risks.never, shape="elementwise.like", saved=True)
row("binomial", shape="elementwise.broadcast", saved=True)
row(
    "cauchy geometric log_normal poisson _sample_dirichlet _standard_gamma",
    shape="elementwise.like",
    saved=True,
)
row("multinomial", shape="factories.multinomial", saved=True)
row("native_dropout", shape="elementwise.like_twice", saved=True)
row("rand randn", shape="factories.of_shape", saved=True)
row("randint", shape="factories.randint", saved=True)
row("randint_like random", shape="factories.random_like", saved=True)
row("randperm", shape="factories.vector", saved=True)
row("dropout", saved=True)

# Torch functions and Tensor methods that never reach the dispatcher under their own names

row(
    """apply_ as_subclass from_dlpack from_file frombuffer _make_subclass _make_wrapper_subclass map_
    map2_ pin_memory record_stream register_hook rename_ retain_grad share_memory_ _view_func""",
    call=Call.UNDISPATCHED,
)
row("as_tensor asarray new", call=Call.SHARES_DATA, saved=True)
row("__bool__", call=Call.TO_NUMBER, converts_to=bool)
row(
    """broadcast_shapes can_cast dense_dim element_size get_device _has_compatible_shallow_copy_type
    has_names is_complex is_conj is_contiguous is_floating_point is_neg is_same_size is_signed __len__
    ndimension nelement numel promote_types result_type size sparse_dim type""",
    call=Call.METADATA,
)
row("detach_", call=Call.DETACHES, saved=True)
row("dim", call=Call.RANK)
row("expand_as reshape_as resize_as_ to type_as view_as", call=Call.LIKE)
row("__float__", call=Call.TO_NUMBER, converts_to=float)
row("from_numpy", call=Call.SHARES_DATA, reads_strides=True, saved=True)
row("__getitem__", call=Call.GET_ITEM)
row("__int__", call=Call.TO_NUMBER, converts_to=int)
row("item", call=Call.TO_NUMBER)
row("new_tensor tensor", call=Call.COPIES_DATA, saved=True)
row("numpy", call=Call.TO_ARRAY, reads_strides=True, saved=True)
row("requires_grad_", call=Call.SETS_REQUIRES_GRAD)
row("__setitem__", call=Call.SET_ITEM, writes_only=Region.ITEM)
row("setitem", writes_only=Region.ITEM)
row("stride", call=Call.STRIDES)
row("tolist", call=Call.TO_LIST, saved=True)
