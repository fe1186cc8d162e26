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


def family(pattern: str, **facts: Any) -> None:
    """Facts about every operator whose full name, such as "aten.view.dtype", has a match for `pattern`."""
    FAMILIES.append((pattern, facts))


# Families. Torch has dozens of each, and adds more. A false match only costs a guard.

family("conv|pool|norm|sample|pad|shuffle", follows_format=True)
family(r"as_strided_|view\.dtype", reads_strides=True)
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
row("detach", bindings={aten.detach.default: Tensor.detach}, saved=True)
row("expand", bindings={aten.expand.default: Tensor.expand}, saved=True)
row("is_set_to view_as_complex_copy", reads_strides=True)
row("permute", bindings={aten.permute.default: torch.permute}, saved=True)
row("select", bindings={aten.select.int: torch.select}, saved=True)
row("split", bindings={aten.split.Tensor: torch.split}, saved=True, load_check="check_pieces")
row("squeeze", in_place_is_view=True, saved=True)
row("t", in_place_is_view=True, bindings={aten.t.default: torch.t}, saved=True)
row("tensor_split", call=Call.READS_OPTIONS, saved=True, load_check="check_pieces")
row("transpose", in_place_is_view=True, bindings={aten.transpose.int: torch.transpose}, saved=True)
row("unbind", bindings={aten.unbind.int: torch.unbind}, saved=True, load_check="check_pieces")
row("unsafe_split", risks=risks.never, saved=True, load_check="check_pieces")
row("unsafe_split_with_sizes _unsafe_view", risks=risks.never, saved=True)
row("unsqueeze", in_place_is_view=True, bindings={aten.unsqueeze.default: torch.unsqueeze}, saved=True)
row("view", bindings={aten.view.default: Tensor.view}, saved=True)
row("view_as_complex", reads_strides=True, saved=True)
row(
    """alias as_strided broadcast_to _conj diagonal flatten movedim narrow _neg_view reshape slice
    split_with_sizes unflatten unfold view_as_real""",
    saved=True,
)

# Factories

row("arange", native="movement.lower_arange", saved=True)
row("empty empty_strided", uninitialised=True, native="movement.lower_empty", saved=True)
row(
    "_empty_affine_quantized _empty_per_channel_affine_quantized empty_permuted empty_quantized",
    uninitialised=True,
)
row("empty_like", risks=risks.never, uninitialised=True, native="movement.lower_empty", saved=True)
row("eye", native="movement.lower_eye", saved=True)
row(
    "fill",
    floats=FloatOperand.MUST_FIT,
    risks=risks.never,
    overwrites=True,
    native="movement.lower_full",
    saved=True,
)
row("full", floats=FloatOperand.MUST_FIT, is_fill=True, native="movement.lower_full", saved=True)
row("full_like", floats=FloatOperand.MUST_FIT, risks=risks.never, native="movement.lower_full", saved=True)
row(
    "new_empty",
    call=Call.LIKE,
    risks=risks.never,
    uninitialised=True,
    native="movement.lower_empty",
    saved=True,
)
row("new_empty_strided", call=Call.LIKE, uninitialised=True, native="movement.lower_empty", saved=True)
row("new_full", call=Call.LIKE, risks=risks.never, native="movement.lower_new_full", saved=True)
row("new_ones", call=Call.LIKE, risks=risks.never, native="movement.lower_ones", saved=True)
row("new_zeros", call=Call.LIKE, risks=risks.never, native="movement.lower_zeros", saved=True)
row("ones", is_fill=True, native="movement.lower_ones", saved=True)
row("ones_like", risks=risks.never, native="movement.lower_ones", saved=True)
row("scalar_tensor", is_fill=True, native="movement.lower_scalar_tensor", saved=True)
row("zero", risks=risks.never, overwrites=True, native="movement.lower_zeros", saved=True)
row("zeros", is_fill=True, native="movement.lower_zeros", saved=True)
row("zeros_like", risks=risks.never, native="movement.lower_zeros", saved=True)
row(
    """bartlett_window blackman_window fft_fftfreq fft_rfftfreq hamming_window hann_window kaiser_window
    linspace logspace tril_indices triu_indices""",
    saved=True,
)

# Copies, joins and padding

row(
    "cat",
    risks=risks.never,
    follows_format=True,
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
row("constant_pad_nd", risks=risks.never, native="movement.lower_constant_pad", saved=True)
row("copy", risks=risks.never, overwrites=True, native="movement.lower_copy", saved=True)
row("flip", risks=risks.never, native="movement.lower_flip", saved=True)
row("lift_fresh_copy", native="movement.lower_clone")
row("_pack_padded_sequence", saved=True, is_ragged=True)
row("_pad_packed_sequence", call=Call.READS_TENSORS, saved=True)
row("pixel_shuffle", native="movement.lower_pixel_shuffle", saved=True)
row("reflection_pad1d reflection_pad2d reflection_pad3d", native="movement.lower_reflection_pad", saved=True)
row("repeat", risks=risks.never, native="movement.lower_repeat", saved=True)
row(
    "replication_pad1d replication_pad2d replication_pad3d",
    native="movement.lower_replication_pad",
    saved=True,
)
row("roll", risks=risks.never, follows_format=True, native="movement.lower_roll", saved=True)
row("select_backward", native="movement.lower_select_backward")
row("slice_backward", native="movement.lower_slice_backward")
row(
    "stack",
    risks=risks.never,
    native="movement.lower_stack",
    bindings={aten.stack.default: torch.stack},
    saved=True,
)
row("_to_copy", risks=risks.never, native="movement.lower_clone", saved=True)
row("tril", risks=risks.never, native="movement.lower_tril", saved=True)
row("triu", risks=risks.never, native="movement.lower_triu", saved=True)
row(
    """block_diag channel_shuffle col2im diag_embed diagonal_copy diagonal_scatter im2col narrow_copy pad
    pixel_unshuffle repeat_interleave rot90 select_scatter slice_scatter tile""",
    saved=True,
)

# Indexing

row("embedding", native="indexing.lower_embedding", saved=True)
row("_embedding_bag _embedding_bag_forward_only", saved=True, is_ragged=True)
row("embedding_dense_backward", native="indexing.lower_embedding_backward")
row("embedding_renorm", writes_only=Region.ROWS, saved=True)
row("gather", native="indexing.lower_gather", saved=True)
row("index", risks=risks.index, native="indexing.lower_index", saved=True)
row(
    "index_add",
    risks=risks.fixed_shapes,
    writes_only=Region.SLICES,
    native="indexing.lower_index_add",
    saved=True,
)
row(
    "index_copy",
    risks=risks.fixed_shapes,
    writes_only=Region.SLICES,
    native="indexing.lower_index_copy",
    saved=True,
)
row("index_fill index_reduce", writes_only=Region.SLICES, saved=True)
row(
    "index_put _index_put_impl",
    writes_only=Region.INDICES,
    kernel_settings=settings.DETERMINISM,
    native="indexing.lower_index_put",
    saved=True,
)
row("index_select", native="indexing.lower_index_select", saved=True)
row(
    "masked_fill",
    risks=risks.masked_fill,
    writes_only=Region.MASKED,
    overwrites=True,
    native="pointwise.lower_masked_fill",
    saved=True,
)
row("masked_scatter", writes_only=Region.MASKED, saved=True)
row(
    "one_hot",
    call=Call.READS_TENSORS,
    composite=Composite.ONE_NODE,
    native="indexing.lower_one_hot",
    saved=True,
)
row("put", writes_only=Region.FLAT, kernel_settings=settings.DETERMINISM, saved=True)
row("scatter", writes_only=Region.GATHERED, native="indexing.lower_scatter", saved=True)
row("scatter_add", writes_only=Region.GATHERED, native="indexing.lower_scatter_add", saved=True)
row("scatter_reduce", writes_only=Region.GATHERED, saved=True)
row("_unsafe_index_put _unsafe_masked_index_put_accumulate", kernel_settings=settings.DETERMINISM)
row("where", risks=risks.never, native="pointwise.lower_where", saved=True)
row(
    """bincount bucketize histc isin masked_select nonzero nonzero_static searchsorted take _unique
    _unique2 unique_consecutive unique_dim _unsafe_index""",
    saved=True,
)

# Reductions and sorting

row("all", native="reductions.lower_all", saved=True)
row("allclose equal", saved=True, compares=True)
row("amax", native="reductions.lower_amax", saved=True)
row("amin", native="reductions.lower_amin", saved=True)
row("any", native="reductions.lower_any", saved=True)
row("argmax", native="reductions.lower_argmax", saved=True)
row("argmin", native="reductions.lower_argmin", saved=True)
row("cumprod", native="reductions.lower_cumprod", saved=True)
row("_assert_async", risks=risks.fixed_shapes, saved=True)
row("cumsum", risks=risks.never, native="reductions.lower_cumsum", saved=True)
row("_is_all_true", risks=risks.never, native="reductions.lower_all", saved=True)
row("_is_any_true", risks=risks.never, native="reductions.lower_any", saved=True)
row("linalg_vector_norm", native="reductions.lower_vector_norm", saved=True)
row("_local_scalar_dense sort topk", risks=risks.never, saved=True)
row("logsumexp", native="reductions.lower_logsumexp", saved=True)
row("max", native="reductions.lower_max", saved=True)
row("mean", native="reductions.lower_mean", saved=True)
row("min", native="reductions.lower_min", saved=True)
row("prod", native="reductions.lower_prod", saved=True)
row("quantile", composite=Composite.QUANTILE, saved=True)
row("std std_mean", native="reductions.lower_std", saved=True)
row("sum", native="reductions.lower_sum", saved=True)
row("var var_mean", native="reductions.lower_var", saved=True)
row(
    """aminmax _assert_tensor_metadata count_nonzero cummax cummin dist kthvalue
    logcumsumexp median mode nanmedian nansum norm renorm trace""",
    saved=True,
)

# Matmuls, linear algebra and FFTs

row(
    "addmm",
    risks=risks.never,
    native="products.lower_addmm",
    bindings={aten.addmm.default: torch.addmm},
    saved=True,
)
row("addmv", native="products.lower_addmv", saved=True)
row("baddbmm", risks=risks.never, native="products.lower_addmm", saved=True)
row("bmm", risks=risks.never, native="products.lower_mm", bindings={aten.bmm.default: torch.bmm}, saved=True)
row("dot vdot", native="products.lower_dot", saved=True)
row(
    "linalg_cond linalg_eigvals linalg_eigvalsh linalg_matrix_rank linalg_svdvals",
    composite=Composite.SPECTRUM,
    saved=True,
    saved_since=2,
)
row("linalg_cross", native="products.lower_cross", saved=True)
row("mm", risks=risks.never, native="products.lower_mm", bindings={aten.mm.default: torch.mm}, saved=True)
row("mv", native="products.lower_mv", saved=True)
row("nanquantile", composite=Composite.QUANTILE, saved=True, saved_since=2)
row(
    """addbmm _addmm_activation addr _cdist_forward cholesky cholesky_inverse cholesky_solve
    _conj_physical corrcoef cov _euclidean_dist _fft_c2c _fft_c2r _fft_r2c geqrf histogram _int_mm
    _linalg_check_errors linalg_cholesky_ex _linalg_det linalg_eig _linalg_eigh
    linalg_householder_product linalg_inv_ex linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_lu_solve
    linalg_matrix_exp linalg_pinv linalg_qr _linalg_slogdet _linalg_solve_ex linalg_solve_triangular
    _linalg_svd lu_unpack ormqr _pdist_forward triangular_solve _trilinear""",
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
row("addcdiv", native="pointwise.lower_addcdiv")
row("addcmul", native="pointwise.lower_addcmul")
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
row("clamp hardtanh", native="pointwise.lower_clamp", saved=True)
row("clamp_max", native="pointwise.lower_clamp_max")
row("clamp_min", native="pointwise.lower_clamp")
row("copysign", native="pointwise.lower_copysign")
row("cos", native="pointwise.lower_cos", bindings={aten.cos.default: torch.cos})
row("cosh", native="pointwise.lower_cosh")
row("deg2rad", native="pointwise.lower_deg2rad")
row(
    "div",
    floats=FloatOperand.ANY,
    risks=risks.division,
    native="pointwise.lower_div",
    bindings={aten.div.Tensor: torch.div},
)
row("elu", native="pointwise.lower_elu", saved=True)
row("elu_backward", native="pointwise.lower_elu_backward")
row("eq", floats=FloatOperand.ANY, native="pointwise.lower_eq")
row("erf", native="pointwise.lower_erf")
row("erfc", native="pointwise.lower_erfc")
row("exp", native="pointwise.lower_exp", bindings={aten.exp.default: torch.exp})
row("exp2", native="pointwise.lower_exp2")
row("expm1", native="pointwise.lower_expm1")
row("floor", native="pointwise.lower_floor")
row("floor_divide", risks=risks.division, native="pointwise.lower_floor_divide", saved=True)
row("fmax", native="pointwise.lower_fmax")
row("fmin", native="pointwise.lower_fmin")
row("fmod", risks=risks.division, native="pointwise.lower_fmod")
row("frac", native="pointwise.lower_frac")
row("ge", floats=FloatOperand.ANY, native="pointwise.lower_ge")
row("gelu", native="pointwise.lower_gelu", saved=True)
row("gelu_backward", native="pointwise.lower_gelu_backward")
row("glu", native="pointwise.lower_glu", saved=True)
row("gt", floats=FloatOperand.ANY, native="pointwise.lower_gt")
row("hardshrink", native="pointwise.lower_hardshrink", saved=True)
row("hardsigmoid", native="pointwise.lower_hardsigmoid", saved=True)
row("hardswish", risks=risks.never, native="pointwise.lower_hardswish", saved=True)
row("hardtanh_backward", native="pointwise.lower_hardtanh_backward")
row("hypot", native="pointwise.lower_hypot")
row("isinf", native="pointwise.lower_isinf")
row("isnan", native="pointwise.lower_isnan")
row("isneginf", native="pointwise.lower_isneginf")
row("isposinf", native="pointwise.lower_isposinf")
row("le", floats=FloatOperand.ANY, native="pointwise.lower_le")
row("leaky_relu", native="pointwise.lower_leaky_relu", saved=True)
row("leaky_relu_backward", native="pointwise.lower_leaky_relu_backward")
row("lerp", native="pointwise.lower_lerp")
row("log", native="pointwise.lower_log", bindings={aten.log.default: torch.log})
row("log10", native="pointwise.lower_log10")
row("log1p", native="pointwise.lower_log1p")
row("log2", native="pointwise.lower_log2")
row("log_sigmoid_forward", native="pointwise.lower_log_sigmoid", saved=True)
row("_log_softmax", native="normalization.lower_log_softmax", saved=True)
row("_log_softmax_backward_data", native="normalization.lower_log_softmax_backward")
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
row("pow", risks=risks.division, native="pointwise.lower_pow")
row("_prelu_kernel", risks=risks.never, native="pointwise.lower_leaky_relu", saved=True)
row("_prelu_kernel_backward", native="pointwise.lower_prelu_backward")
row("rad2deg", native="pointwise.lower_rad2deg")
row("reciprocal", native="pointwise.lower_reciprocal")
row(
    "relu",
    native="pointwise.lower_relu",
    bindings={aten.relu.default: torch.relu, aten.relu_.default: Tensor.relu_},
)
row("remainder", risks=risks.division, native="pointwise.lower_remainder")
row("round", native="pointwise.lower_round")
row("rrelu_with_noise", native="pointwise.lower_rrelu", saved=True)
row("rrelu_with_noise_backward", native="pointwise.lower_rrelu_backward")
row("__rshift__", native="pointwise.lower_bitwise_right_shift", saved=True)
row("rsqrt", native="pointwise.lower_rsqrt", bindings={aten.rsqrt.default: torch.rsqrt})
row("rsub", floats=FloatOperand.ANY, native="pointwise.lower_rsub", saved=True)
row("_safe_softmax", risks=risks.never, native="normalization.lower_safe_softmax", saved=True)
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
row("sinh", native="pointwise.lower_sinh")
row("_softmax", native="normalization.lower_softmax", saved=True)
row("_softmax_backward_data", native="normalization.lower_softmax_backward")
row("softplus", risks=risks.never, native="pointwise.lower_softplus", saved=True)
row("softplus_backward", native="pointwise.lower_softplus_backward")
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
row(
    "complex conj_physical heaviside __ilshift__ __irshift__ log_softmax _masked_softmax polar softmax",
    saved=True,
)

# Layers

row("_adaptive_avg_pool2d", native="windows.lower_adaptive_avg_pool", saved=True)
row("_adaptive_avg_pool2d_backward", native="windows.lower_adaptive_avg_pool_backward")
row("adaptive_max_pool2d", native="windows.lower_adaptive_max_pool", saved=True)
row(
    "adaptive_max_pool2d_backward",
    risks=risks.fixed_shapes,
    native="windows.lower_adaptive_max_pool_backward",
)
row("avg_pool2d", native="windows.lower_avg_pool", saved=True)
row("avg_pool2d_backward", native="windows.lower_avg_pool_backward")
row("batch_norm_update_stats cudnn_batch_norm miopen_batch_norm", writes_statistics=True)
row(
    "convolution",
    native="convolution.lower_convolution",
    bindings={aten.convolution.default: torch.convolution},
    saved=True,
    load_check="check_convolution",
)
row("convolution_backward", native="convolution.lower_convolution_backward")
row(
    "gru",
    composite=Composite.ONE_NODE,
    gates=3,
    native="recurrent.lower_gru",
    saved=True,
    load_check="check_recurrent",
)
row("linear", added_term=AddedTerm.BIAS)
row(
    "lstm",
    composite=Composite.ONE_NODE,
    gates=4,
    native="recurrent.lower_lstm",
    saved=True,
    load_check="check_recurrent",
)
row("max_pool1d", composite=Composite.ONE_NODE, native="windows.lower_max_pool1d", saved=True)
row("max_pool2d_with_indices", risks=risks.never, native="windows.lower_max_pool", saved=True)
row("max_pool2d_with_indices_backward", native="windows.lower_max_pool_backward")
row("max_unpool2d max_unpool3d", kernel_settings=settings.DETERMINISM, saved=True)
row(
    "native_batch_norm",
    risks=risks.never,
    writes_statistics=True,
    native="normalization.lower_batch_norm",
    saved=True,
    load_check="check_batch_norm",
)
row("native_batch_norm_backward", native="normalization.lower_batch_norm_backward")
row(
    "_native_batch_norm_legit _native_batch_norm_legit_no_training", saved=True, load_check="check_batch_norm"
)
row("native_group_norm", native="normalization.lower_group_norm", saved=True)
row(
    "native_layer_norm",
    native="normalization.lower_layer_norm",
    bindings={aten.native_layer_norm.default: torch.native_layer_norm},
    saved=True,
)
row("native_layer_norm_backward", native="normalization.lower_layer_norm_backward")
row("_native_multi_head_attention", native="attention.lower_multi_head_attention", saved=True)
row(
    "rnn_relu",
    composite=Composite.ONE_NODE,
    gates=1,
    native="recurrent.lower_rnn_relu",
    saved=True,
    load_check="check_recurrent",
)
row(
    "rnn_tanh",
    composite=Composite.ONE_NODE,
    gates=1,
    native="recurrent.lower_rnn_tanh",
    saved=True,
    load_check="check_recurrent",
)
row("scaled_dot_product_attention", added_term=AddedTerm.ATTENTION_MASK, saved=True)
row(
    "_scaled_dot_product_flash_attention_for_cpu",
    risks=risks.never,
    native="attention.lower_flash_attention",
    saved=True,
    load_check="check_attention",
)
row("_scaled_dot_product_flash_attention_for_cpu_backward", native="attention.lower_flash_attention_backward")
row("_transformer_encoder_layer_fwd", native="attention.lower_encoder_layer", saved=True)
row("upsample_nearest1d upsample_nearest2d", native="movement.lower_upsample", saved=True)
row("_weight_norm_interface", native="normalization.lower_weight_norm", saved=True)
row(
    """_adaptive_avg_pool3d adaptive_max_pool3d affine_grid_generator avg_pool3d grid_sampler_2d
    grid_sampler_3d layer_norm max_pool3d_with_indices upsample_bicubic2d _upsample_bicubic2d_aa
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_linear1d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_trilinear3d""",
    saved=True,
)

# Losses

row("ctc_loss", call=Call.READS_TENSORS, saved=True)
row("huber_loss", native="losses.lower_huber_loss", saved=True)
row("huber_loss_backward", native="losses.lower_huber_loss_backward")
row("mse_loss", native="losses.lower_mse_loss", saved=True)
row("mse_loss_backward", native="losses.lower_mse_loss_backward")
row("nll_loss2d_backward", risks=risks.fixed_shapes)
row("nll_loss2d_forward", risks=risks.fixed_shapes, saved=True)
row("nll_loss_backward", risks=risks.fixed_shapes, native="losses.lower_nll_loss_backward")
row("nll_loss_forward", risks=risks.fixed_shapes, native="losses.lower_nll_loss", saved=True)
row("smooth_l1_loss", native="losses.lower_smooth_l1_loss", saved=True)
row("smooth_l1_loss_backward", native="losses.lower_smooth_l1_loss_backward")
row(
    """binary_cross_entropy binary_cross_entropy_with_logits multi_margin_loss
    multilabel_margin_loss_forward soft_margin_loss""",
    saved=True,
)

# Random numbers

row("bernoulli exponential normal", risks=risks.distribution, saved=True)
row("rand_like", risks=risks.never, filled_by=aten.uniform_.default, saved=True)
row("randn_like", risks=risks.never, filled_by=aten.normal_.default, saved=True)
row("uniform", risks=risks.never, saved=True)
row(
    """binomial cauchy dropout geometric log_normal multinomial native_dropout poisson rand randint
    randint_like randn random randperm _sample_dirichlet _standard_gamma""",
    saved=True,
)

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
