"""The kernel for a `Convolve`."""

from __future__ import annotations

import torch

from ...ir.convolve import Convolve
from ...ir.expressions import total
from ...ir.views import View
from ..contract_kernel import numbered_epilogue
from ..map_kernel import Numbering
from ..stand_ins import StandIns
from ..target import Target
from ..text import Code
from ..vectors import Access, Launch
from .base import ConvolutionSpec, TiledKernel
from .depthwise import DepthwiseEmitter
from .direct import DirectEmitter
from .filterwise import FilterwiseEmitter
from .filterwise_plan import Filterwise
from .filterwise_winograd import FilterwiseWinogradEmitter
from .plan import Direct, Winograd, plan
from .winograd_bands import WinogradEmitter


class ConvolutionKernel(ConvolutionSpec):
    def emit(self) -> Code:
        code = TiledKernel(self.operands, self.epilogue.parameters, self.sizes)
        if isinstance(self.method, Direct):
            DirectEmitter(self, code, self.method).run()
        elif isinstance(self.method, Winograd):
            WinogradEmitter(self, code, self.method).run()
        elif isinstance(self.method, Filterwise):
            emitter = FilterwiseWinogradEmitter if self.method.is_winograd else FilterwiseEmitter
            emitter(self, code, self.method).run()
        else:
            DepthwiseEmitter(self, code, self.method).run()
        return code.finish()

    def tasks(self) -> int:
        return self.workers


def describe(statement: Convolve, target: Target) -> Launch:
    numbering, operands = Numbering(target), []
    table = numbering.stand_ins = StandIns(coarse=lambda _: 2)

    def access(view: View) -> Access:
        operands.append(view.start)
        return Access(len(operands) - 1, view.dtype, table.each(view.strides))

    out, x = access(statement.out), access(statement.x)
    filters = statement.filters and access(statement.filters)
    workspace = access(statement.workspace).operand if statement.workspace else None
    epilogue = total(torch.float32) if statement.epilogue is None else statement.epilogue
    numbered, images = numbered_epilogue(epilogue, numbering, len(operands)), table.of(statement.out.shape[0])
    operands += numbering.operands
    rest = len(operands), len(table.sizes), statement.workers, statement.declines
    kernel = ConvolutionKernel(plan(statement, target), images, out, x, filters, workspace, numbered, *rest)
    return Launch(kernel, operands, list(numbering.parameters), table.sizes)
