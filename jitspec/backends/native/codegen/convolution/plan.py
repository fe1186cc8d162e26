"""Chooses how a convolution is computed, and in what pieces.

The output is cut into *bands* of rows. A thread copies what a band reads into its *workspace*, in the form
that the method needs, and then takes the filters through it.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from .....core.sizes import hint
from ...ir.convolve import Axis, Convolve
from ..contract_plan import count_parts
from ..target import L2, LINE, Target
from ..vectors import MAX_SHUFFLED_STRIDE
from .filterwise_plan import Filterwise, plan_filterwise

ITEM = 4  # bytes of a float32
BAND_BYTES = L2 // 2  # of what one band reads
ALIASING = 2048  # planes a multiple of this many bytes apart crowd into a few sets of the cache
TILE_VECTORS = 3  # of pixels in a tile of the direct method
POINTS = 16  # of a transformed 4 x 4 patch. Each takes one matmul.
MAX_KEPT_BYTES = 8 * L2  # of transformed filters that a thread keeps for its next band
MAX_ROW_BYTES = 4 * L2  # of one transformed row of patches
BLOCK_CHANNELS = 32  # whose filters are transformed together, if those of a slab would crowd L2
FEW_PATCHES = 16  # with no more, the filters' transform weighs so much that half a block, in L1, is faster
MAX_TRIMMED_SIDE = 8  # patches. On a larger plane, to skip a row or a column of them saves too little.
MIN_WINOGRAD_CHANNELS = 32  # with fewer, the transforms' rounding errors outweigh those of the shorter sums
MIN_WORK = 1 << 19  # multiplications. With fewer, the copies and the longer code do not pay.
MIN_DEPTHWISE_SIDE = 4  # a smaller plane is better vectorised across the channels
# For pointwise convolutions with AVX2.
MIN_NARROW_BANDS = 12  # with fewer, the last one computes too many pixels again
MIN_NARROW_CHANNELS = 16  # with fewer, the time goes to the stores, which long runs suit
PACKED_CHANNELS, PACKED_FILTERS = 128, 64  # from which an aligned copy of the input pays
MAX_UNROLLED_TAPS, MAX_DEPTHWISE_TAPS = 9, 13 * 13  # between them, a window takes a loop over its columns

# Cycles, measured with AVX-512.
FMA = 0.5
NARROW = 0.3  # vectors that a tile of one vector wastes, since loads bound it
PACK = 3  # to copy one vector of input
LEFTOVER = 2  # times longer for a pixel that is a dot product, since loads bound it too
FOLD = 30  # to add up the lanes of a tile of dot products, and to store it
TRANSFORM_INPUT, TRANSFORM_FILTER, TRANSFORM_OUTPUT = 50, 50, 40  # for a vector of patches or filters
FETCH, FAR_FETCH = 30, 60  # to bring `POINTS` vectors of transformed filters from L2, and from beyond it
BEYOND_BAND = 1.02  # times longer, for a band of up to twice `BAND_BYTES`


class Geometry(NamedTuple):
    groups: int
    channels: int  # in each group
    filters: int  # in each group
    source: tuple[int, int]  # the input's rows and columns
    rows: int
    columns: int
    down: Axis
    across: Axis

    @property
    def taps(self) -> int:
        return self.down.size * self.across.size


class Direct(NamedTuple):
    """A band has `rows` whole rows, or is part of one row. Its pixels are numbered as in the output."""

    geometry: Geometry
    lanes: int
    rows: int
    columns: int
    tile: tuple[int, int]  # filters, and vectors of pixels
    packs: bool = True  # or else the input is read where it lies
    leftover: int = 0  # pixels after the last whole vector that are computed as dot products

    @property
    def pixels(self) -> int:
        return self.rows * self.columns

    @property
    def bands(self) -> tuple[int, int]:
        return count_parts(self.geometry.rows, self.rows), count_parts(self.geometry.columns, self.columns)

    @property
    def shares_rows(self) -> bool:
        """Whether taps above one another read one copy of the input, some rows apart."""
        down = self.geometry.down
        return down.stride * (self.rows + (down.reach - 1) // down.stride) < down.size * self.rows

    @property
    def copies(self) -> tuple[int, int]:
        """How many copies of a channel each column of taps needs, and the rows in each."""
        down = self.geometry.down
        if self.shares_rows:
            return down.stride, self.rows + (down.reach - 1) // down.stride
        return down.size, self.rows

    @property
    def copy_size(self) -> int:
        """With room for the last row's last vector."""
        before = (self.copies[1] - 1) * self.columns
        return (count_parts(before, self.lanes) + count_parts(self.columns, self.lanes)) * self.lanes

    @property
    def channel_size(self) -> int:
        return odd_lines(self.copies[0] * self.geometry.across.size * self.copy_size)

    @property
    def packed_size(self) -> int:
        return self.packs * self.geometry.channels * self.channel_size

    @property
    def workspace(self) -> int:
        return self.packed_size + self.leftover * self.geometry.channels * self.geometry.taps

    @property
    def cycles(self) -> float:
        """For one group of one image."""
        g, (height, width) = self.geometry, self.tile
        terms, vectors = g.channels * g.taps, count_parts(self.pixels - self.leftover, self.lanes)
        steps = vectors + LEFTOVER * self.leftover / self.lanes + NARROW * (vectors % width == 1)
        tile = FMA * height * terms * steps + FOLD * self.leftover
        packing = PACK * g.channels * g.across.size * math.prod(self.copies) * self.packs
        band = count_parts(g.filters, height) * tile + packing * count_parts(self.columns, self.lanes)
        is_large = ITEM * g.channels * self.copies[0] * g.across.size * self.copy_size > BAND_BYTES
        return math.prod(self.bands) * band * (BEYOND_BAND if is_large else 1)


class Winograd(NamedTuple):
    """F(2 x 2, 3 x 3). A band has `rows` rows of patches, and a *slab* is the filters of one tile."""

    direct: Direct  # for a band and a slab that the transforms do not suit
    rows: int
    tile: tuple[int, int]  # the most patches, and vectors of filters
    keeps_filters: bool  # from one band to the next

    @property
    def columns(self) -> int:
        return count_parts(self.direct.columns, 2)

    @property
    def patches(self) -> int:
        return self.rows * self.columns

    @property
    def bands(self) -> int:
        return count_parts(self.direct.geometry.rows, 2 * self.rows)

    @property
    def slab(self) -> int:
        return self.tile[1] * self.direct.lanes

    @property
    def slabs(self) -> int:
        return self.direct.geometry.filters // self.slab

    @property
    def block(self) -> int:
        """The channels whose filters are transformed, and then multiplied, in one go."""
        channels = self.direct.geometry.channels
        is_large = ITEM * POINTS * channels * self.slab >= L2 // 2
        size = BLOCK_CHANNELS // 2 if self.patches <= FEW_PATCHES else BLOCK_CHANNELS
        return size if is_large and not self.keeps_filters and channels % size == 0 else channels

    def needed(self, point: int) -> tuple[int, int]:
        """The rows and columns of patches that need this point.

        A patch's last row of points serves only its second row of results, which the last patches of an odd
        plane do not have. So too for columns.
        """
        g, (row, column) = self.direct.geometry, divmod(point, 4)
        if self.block == g.channels:
            return self.rows, self.columns
        trims_rows = row == 3 and self.bands == 1 and 1 < self.rows <= MAX_TRIMMED_SIDE
        trims_columns = column == 3 and 1 < self.columns <= MAX_TRIMMED_SIDE
        return self.rows - trims_rows * (g.rows % 2), self.columns - trims_columns * (g.columns % 2)

    # Distances in the workspace. Each leaves room for a last vector that sticks out.

    @property
    def input_point(self) -> int:
        return odd_lines(self.direct.geometry.channels * self.patches + self.direct.lanes)

    @property
    def filter_point(self) -> int:
        return odd_lines(self.block * self.slab)

    @property
    def product_point(self) -> int:
        return odd_lines(self.patches * self.slab)

    @property
    def plane(self) -> int:
        return odd_lines(self.direct.pixels + self.direct.lanes)

    @property
    def parts(self) -> dict[str, int]:
        """The size of each part of the workspace."""
        kept = self.slabs if self.keeps_filters else 1
        return {
            "inputs": POINTS * self.input_point,
            "products": POINTS * self.product_point,
            "pixels": self.plane * self.slab,
            "planes": self.slab * self.plane,
            "is_even": odd_lines(kept),
            "filters": kept * POINTS * self.filter_point,
            "direct": self.direct.workspace,
        }

    @property
    def workspace(self) -> int:
        return sum(self.parts.values())

    @property
    def cycles(self) -> float:
        g, lanes = self.direct.geometry, self.direct.lanes
        filters = g.filters // lanes
        fetch = FAR_FETCH if ITEM * self.parts["filters"] > 3 * L2 else FETCH
        band = (
            TRANSFORM_INPUT * g.channels * self.rows * count_parts(self.columns, lanes)
            + (FMA * POINTS * self.patches + fetch) * g.channels * filters
            + TRANSFORM_OUTPUT * self.patches * filters
        )
        uses = 1 if self.keeps_filters else self.bands
        return self.bands * band + uses * TRANSFORM_FILTER * g.channels * filters


class Depthwise(NamedTuple):
    """Each channel on its own, read where it lies."""

    geometry: Geometry
    lanes: int
    registers: int
    workspace: int = 0


Method = Direct | Winograd | Depthwise | Filterwise


def odd_lines(count: int) -> int:
    """At least `count` elements. Rows that lie an odd number of lines apart share no set of the cache."""
    return (count_parts(count * ITEM, LINE) | 1) * LINE // ITEM


def is_worth_a_kernel(statement: Convolve, target: Target) -> bool:
    """Or else it is a `Contract` or a `Map` over a padded copy."""
    (rows, columns), (down, across) = statement.out.shape[2:], statement.axes
    # Padding takes masked loads, which NEON lacks, and positions of 32 bits.
    reach = max(*statement.x.shape[2:], columns * across.stride + across.reach + across.padding)
    if target.vector_bytes < 32 or reach >= 1 << 30 or min(columns, statement.x.shape[3]) < 2:
        return False
    if across.stride > MAX_SHUFFLED_STRIDE:
        return False
    if statement.filters is None or statement.is_depthwise:
        most_taps = MAX_DEPTHWISE_TAPS if statement.filters else MAX_UNROLLED_TAPS
        return down.size * across.size <= most_taps and min(rows, columns) >= MIN_DEPTHWISE_SIDE
    # A contraction is faster on a known number of small images, and copies nothing for a single filter.
    images = statement.out.shape[0]
    fewest_vectors = 1 if type(images) is not int else 2 if images == 1 else TILE_VECTORS
    fills_tile = rows * columns * ITEM >= fewest_vectors * target.vector_bytes
    has_one_filter = statement.out.shape[1] * statement.filters.shape[1] == statement.x.shape[1]
    return fills_tile and not has_one_filter and hint(statement.work) >= MIN_WORK


def plan(statement: Convolve, target: Target) -> Method:
    if statement.is_filterwise:
        return plan_filterwise(statement, target)
    out, x, filters = statement.out, statement.x, statement.filters
    channels = filters.shape[1] if filters else 1
    groups = x.shape[1] // channels
    (height, width), (rows, columns) = x.shape[2:], out.shape[2:]
    g = Geometry(groups, channels, out.shape[1] // groups, (height, width), rows, columns, *statement.axes)
    if filters is None or statement.is_depthwise:
        return Depthwise(g, target.vector_bytes // ITEM, target.registers)
    is_pointwise = g.down == g.across == Axis(1, 1, 0, 1) and g.source == (rows, columns)
    if is_pointwise := is_pointwise and (height == 1 or x.strides[2] == width):
        g = g._replace(source=(1, rows * columns), rows=1, columns=rows * columns)
    # The two layouts that torch gives to weights.
    first = filters.select(0, 0)
    is_dense = any(first.permute(*order).is_contiguous() for order in [(0, 1, 2), (1, 2, 0)])
    has_one_image = type(out.shape[0]) is int and out.shape[0] == 1
    return _plan(g, is_pointwise, is_dense, has_one_image, target)


@functools.lru_cache(maxsize=1024)
def _plan(g: Geometry, is_pointwise: bool, is_dense: bool, has_one_image: bool, target: Target) -> Method:
    options: list[Direct | Winograd] = [*_direct_options(g, is_pointwise, is_dense, target)]
    is_plain = all((axis.size, axis.stride, axis.dilation) == (3, 1, 1) for axis in (g.down, g.across))
    if is_plain and is_dense and g.groups == 1:
        transforms = _winograd_options(g, has_one_image, target)
        # `cycles` counts one image. On a tiny plane most of it is the filters, which a batch transforms once.
        is_tiny = not has_one_image and g.rows * g.columns * ITEM < 2 * target.vector_bytes
        keeping = [option for option in transforms if is_tiny and option.keeps_filters]
        options = [*keeping] if keeping else [*options, *transforms]
    return min(options, key=lambda option: option.cycles)


def _direct(g: Geometry, rows: int, columns: int, target: Target) -> Direct:
    lanes, sums = target.vector_bytes // ITEM, target.registers * 3 // 4
    tallest = sums // min(TILE_VECTORS, max(rows * columns // lanes, 2))
    height = count_parts(g.filters, count_parts(g.filters, tallest))
    return Direct(
        g, lanes, rows, columns, (height, min(sums // height, target.registers // (height + 1) + 1, 6))
    )


def _direct_options(g: Geometry, is_pointwise: bool, is_dense: bool, target: Target) -> list[Direct]:
    lanes = target.vector_bytes // ITEM
    suits_narrow = g.channels >= MIN_NARROW_CHANNELS and g.columns >= TILE_VECTORS * lanes
    if is_pointwise and target.vector_bytes < LINE and suits_narrow:
        options = _narrow_options(g, target)
    else:
        options = _band_options(g, is_pointwise, target)
    if is_dense and g.channels * g.taps % lanes == 0:
        # Not where bands overlap: two threads would store a pixel, with its terms added in different orders.
        apart = [option for option in options if g.rows % option.rows == g.columns % option.columns == 0]
        options += [option._replace(leftover=option.pixels % lanes) for option in apart]
    return options


def _narrow_options(g: Geometry, target: Target) -> list[Direct]:
    """For a pointwise convolution with AVX2, whose tile would wait for an input that came from L2.

    So a band is one tile wide and stays in L1, or a tile reads just one aligned line of each channel.
    """
    lanes, sums = target.vector_bytes // ITEM, target.registers * 3 // 4
    packs = g.channels >= PACKED_CHANNELS and g.filters >= PACKED_FILTERS
    options = []
    for width in (2,) if packs else (2, TILE_VECTORS):
        height = count_parts(g.filters, count_parts(g.filters, sums // width))
        columns = width * lanes if g.columns >= MIN_NARROW_BANDS * 2 * lanes else g.columns
        options.append(Direct(g, lanes, 1, columns, (height, width), packs or _is_aliased(g)))
    return options


def _is_aliased(g: Geometry) -> bool:
    return g.columns * ITEM % ALIASING == 0


def _band_options(g: Geometry, is_pointwise: bool, target: Target) -> list[Direct]:
    lanes = target.vector_bytes // ITEM
    per_pixel = ITEM * g.channels * g.across.size * min(g.down.size, g.down.stride)
    most = max(BAND_BYTES // per_pixel, 2 * TILE_VECTORS * lanes)
    if g.rows == 1 or g.columns > 2 * most:
        counts = {count_parts(g.columns, limit) for limit in (most, 2 * most)}
        units = lanes, TILE_VECTORS * lanes
        lengths = {min(count_parts(g.columns, n * unit) * unit, g.columns) for n in counts for unit in units}
        options = [_direct(g, 1, columns, target) for columns in sorted(lengths)]
    else:
        fewest = count_parts(lanes, g.columns)
        heights = range(fewest, min(max(2 * most // g.columns, fewest), g.rows) + 1)
        options = [_direct(g, rows, g.columns, target) for rows in heights]
    return [option._replace(packs=not is_pointwise or _is_aliased(g)) for option in options]


def _winograd_options(g: Geometry, has_one_image: bool, target: Target) -> list[Winograd]:
    lanes, columns, rows = target.vector_bytes // ITEM, count_parts(g.columns, 2), count_parts(g.rows, 2)
    row_bytes = ITEM * POINTS * (g.channels + 2 * lanes) * columns  # with its products
    if g.channels < MIN_WINOGRAD_CHANNELS or g.channels % lanes or g.filters % lanes:
        return []
    vectors = 1 if g.filters % (2 * lanes) else 2
    tallest = (target.registers - vectors - 2) // vectors
    fits = ITEM * POINTS * g.channels * g.filters <= MAX_KEPT_BYTES
    is_large = ITEM * POINTS * g.channels * g.filters > 2 * L2  # then one band saves reading them again
    options = []
    for count in range(1, rows + 1):
        limit = MAX_ROW_BYTES if count == 1 else 2 * L2 if count == rows and is_large else L2
        if count * row_bytes <= limit and 2 * count * g.columns >= lanes:
            direct = _direct(g._replace(filters=vectors * lanes), 2 * count, g.columns, target)
            keeps = fits and not (has_one_image and count == rows)
            options.append(Winograd(direct._replace(geometry=g), count, (tallest, vectors), keeps))
    return options
