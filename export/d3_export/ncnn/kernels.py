"""The portable kernels, with whole operators in the places where ncnn has one layer for the job."""

from collections.abc import Sequence

from d3_export.graph import Value
from d3_export.kernels.base import DecoderKernels, Kernels
from d3_export.kernels.portable import PortableDecoderKernels, PortableVisionKernels
from d3_export.kernels.products import Products
from d3_export.parameters import Linear

NCNN_OPSET = 24  # the first with Swish; only the translator reads these graphs


class NcnnProducts(Products):
    def in_fp32(self) -> Products:
        return self

    def multiply(self, x: Value, linears: Sequence[Linear]) -> list[Value]:
        graph, results = self.graph, []
        rows = graph.reshape(x, -1, linears[0].weight.shape[1])
        for linear in linears:
            parameters = [graph.parameter(parameter) for parameter in (linear.weight, linear.bias) if parameter]
            results.append(graph.reshape(graph.op("Gemm", rows, *parameters, transB=1), 1, -1, linear.weight.shape[0]))
        return results


class NcnnVisionKernels(PortableVisionKernels):
    def gelu(self, x: Value, exact: bool) -> Value:
        return Kernels.gelu(self, x, exact)


class NcnnDecoderKernels(PortableDecoderKernels):
    def silu(self, x: Value) -> Value:
        return self.graph.op("Swish", x)

    def unit_length(self, x: Value, size: int) -> Value:
        return DecoderKernels.unit_length(self, x, size)
