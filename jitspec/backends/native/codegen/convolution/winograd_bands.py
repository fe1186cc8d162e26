"""Takes each band through the slabs of Winograd's method, and the sums through the epilogue.

The sums come from a subroutine, which is nearly all of the code. Layers that differ only in their epilogues,
as those of a residual block do, share it.
"""

from __future__ import annotations

import functools

from ..contract_plan import Epilogue
from ..text import Code, Index
from .base import ConvolutionSpec, TiledKernel
from .plan import POINTS, Winograd
from .winograd import SlabEmitter, WorkspaceEmitter

_NO_EPILOGUE = Epilogue((), 0, 0, 0, 0)
_ARGUMENTS = ("ptr", "%x"), ("i64", "%top"), ("i64", "%slab"), ("i1", "%is_new_band"), ("i1", "%is_new_slab")


@functools.lru_cache(maxsize=16)
def _subroutine(kernel: ConvolutionSpec, plan: Winograd) -> Code:
    code = TiledKernel(kernel.operands, arguments=_ARGUMENTS)
    SlabEmitter(kernel, code, plan).run(*(name for _, name in _ARGUMENTS))
    return code.finish()


def _without_results(kernel: ConvolutionSpec) -> ConvolutionSpec:
    """Only what the sums of one image depend on."""
    assert kernel.workspace is not None
    x = kernel.x._replace(strides=(0, *kernel.x.strides[1:]))
    return kernel._replace(
        images=1, out=x, x=x, epilogue=_NO_EPILOGUE, operands=kernel.workspace + 1, sizes=0
    )


class WinogradEmitter(WorkspaceEmitter):
    def run(self) -> None:
        code, plan = self.code, self.plan
        counts, subroutine = (
            [self.kernel.images, plan.bands],
            _subroutine(_without_results(self.kernel), plan),
        )
        if plan.needed(POINTS - 1) != (plan.rows, plan.columns):  # unneeded products have to be finite
            self.clear(self.parts["products"], plan.parts["products"])
        first_item, _ = self.share(code.product([*counts, plan.slabs]))

        def band(number: Index, first: Index, end: Index) -> None:
            image, down = code.unravel(number, counts)
            x, top = code.address(self.kernel.x, [image, 0, 0, 0]), code.product([down, 2 * plan.rows])

            def slab(index: Index, _: list[str]) -> None:
                done = code.linear([(number, plan.slabs), (first_item, -1)], index)
                values = x, top, index, code.test("eq", index, first), code.test("slt", done, plan.slabs)
                code.run(
                    subroutine, [(kind, str(v)) for (kind, _), v in zip(_ARGUMENTS, values, strict=True)]
                )
                self._store(image, top, code.product([index, plan.slab]))

            code.loop(first, end, slab)

        self.each_band(code.product(counts), plan.slabs, band)

    def _store(self, image: Index, top: Index, first: Index) -> None:
        """Take the planes through the epilogue. The last band may have rows beyond the output."""
        code, g, plan, lanes = self.code, self.geometry, self.plan, self.lanes
        start = code.product([top, g.columns])
        pixels = code.smaller(code.linear([(start, -1)], g.rows * g.columns), plan.direct.pixels)
        whole = self.divide(pixels, lanes)
        rest = code.linear([(whole, -lanes)], pixels)

        def plane(index: Index) -> None:
            def store(vector: Index, count: Index) -> None:
                total = self.load(self.parts["planes"], (index, plan.plane), (vector, lanes))
                corner = [image, code.linear([(index, 1)], first), 0, code.linear([(vector, lanes)], start)]
                self.finish({(0, 0, 0, 0): total}, corner, count)

            code.loop_if_any(0, whole, lambda vector, _: store(vector, lanes))
            if rest != 0:
                with code.when(code.test("sgt", rest, 0)):
                    store(whole, rest)

        self.repeat(plan.slab, plane)
