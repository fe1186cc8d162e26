"""The functions and methods of NumPy that have no effect beyond their operands, by what they do to layouts.

A name stands for the function and for the method. Functions that warn about values in other ways than through
the error state, such as `nanmean`, are left out.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...runtime.arrays import view_of

# The result may be the first operand, or lie in its memory.
VIEWS = set(
    """array asarray asanyarray ascontiguousarray astype atleast_1d atleast_2d atleast_3d broadcast_to conj
    conjugate diag diagonal expand_dims flip fliplr flipud getattr getitem hsplit imag moveaxis ravel real
    reshape rot90 split array_split squeeze swapaxes transpose view vsplit""".split()
)
# These return their operand or a copy, by its dtype alone.
CONVERSIONS = {"asarray", "asanyarray"}
# The shape of the result follows from those of all operands, if they are passed by position.
BROADCASTING = set("clip dot inner isclose kron matmul operator outer".split())
# It follows from the shape of the first operand, if the others are constants.
SHAPED_BY_FIRST = VIEWS | set(
    """all amax amin angle any argmax argmin argpartition argsort around average column_stack concatenate copy
    __copy__ count_nonzero cumprod cumsum diff dstack flatten hstack max mean median min nan_to_num norm
    ones_like pad partition prod ptp repeat roll round sort stack std sum tile trace tril triu var vstack
    tolist zeros_like fft ifft irfft rfft fftshift det inv""".split()
)
# It may depend on values.
UNSURE = set(
    """allclose append arange argwhere array_equal bincount choose compress delete digitize einsum empty
    empty_like eye flatnonzero full full_like identity insert interp isin item linspace meshgrid nonzero ones
    ravel_multi_index searchsorted select solve take take_along_axis tensordot unique unravel_index
    where zeros hanning hamming""".split()
)
# They warn, and not through the error state, if there are too few elements.
AVERAGES = {"average", "mean", "median", "std", "var"}
# With constant options these cannot raise for one array and pass for another of the same layout.
NEVER_FAIL = set("copy __copy__ flatten getattr getitem ravel reshape squeeze swapaxes transpose".split())
# Methods that write to their array.
WRITING_METHODS = {"fill", "partition", "sort"}
UFUNC_METHODS = {"accumulate", "outer", "reduce"}
# The functions of `math` that take NumPy's scalars.
MATH = """acos asin atan atan2 ceil copysign cos degrees exp fabs floor fmod hypot isfinite isinf isnan log
    log10 log1p log2 pow radians sin sqrt tan tanh""".split()
# They read no values.
METADATA_FUNCTIONS = {np.shape, np.size, np.ndim, np.isscalar}

NAMES = BROADCASTING | SHAPED_BY_FIRST | UNSURE
FUNCTIONS: dict[Any, str] = {
    function: name
    for module in (np, np.linalg, np.fft)
    for name in NAMES
    if callable(function := vars(module).get(name))
} | {view_of: "view"}
