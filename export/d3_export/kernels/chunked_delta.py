"""The gated delta rule as matrix products over chunks of tokens.

Within a chunk, with Γ[i, j] the decay from token j to token i, e the decay since the chunk began and S the state then:

    A = strictly lower part of (βK Kᵀ) ⊙ Γ
    U = (I + A)⁻¹ (βV - (e βK) S)
    O = (e Q) S + ((Q Kᵀ) ⊙ Γ) U
    next S = e_last S + (Γ[last] K)ᵀ U

Tensors are [heads, chunks, tokens in a chunk, width]; only the terms with S go chunk by chunk.
"""

import numpy as np
from numpy.typing import ArrayLike

from d3_export.graph import Graph, Value
from d3_export.parameters import DeltaRule

CHUNK = 32


def chunked_delta_rule(
    graph: Graph, rule: DeltaRule, length: int, query: Value, key: Value, value: Value, decay: Value, beta: Value
) -> Value:
    """Inputs and the output are [1, length, heads * width]; `decay` is a logarithm."""
    chunks, op = -(-length // CHUNK), graph.op

    def in_chunks(x: Value) -> Value:
        if spare := chunks * CHUNK - length:
            x = op("Pad", x, graph.constant([0, 0, 0, 0, spare, 0]))
        return op("Transpose", graph.reshape(x, chunks, CHUNK, rule.value_heads, -1), perm=[2, 0, 1, 3])

    def transposed(x: Value) -> Value:
        return op("Transpose", x, perm=[0, 1, 3, 2])

    query, key, value, decay, beta = map(in_chunks, (query, key, value, decay, beta))
    query = op("Mul", query, graph.number(rule.key_size**-0.5))
    lower, strictly_lower = (graph.number(np.tri(CHUNK, k=k)) for k in (0, -1))
    # Each span's decays are added up by themselves: a difference of running sums would lose the small ones.
    between = op("Mul", op("Exp", op("MatMul", lower, op("Mul", decay, strictly_lower))), lower)
    since_start = op("Exp", op("MatMul", lower, decay))
    key_columns, weighted_key = transposed(key), op("Mul", key, beta)
    inverse = _inverse_of_one_plus(graph, op("Mul", op("MatMul", weighted_key, key_columns), between))
    terms = [
        op("MatMul", inverse, op("Mul", value, beta)),
        op("MatMul", inverse, op("Mul", weighted_key, since_start)),
        op("Mul", query, since_start),
        op("Mul", op("MatMul", query, key_columns), between),
        op("Mul", key_columns, graph.split(between, [CHUNK - 1, 1], axis=2)[1]),
        graph.split(since_start, [CHUNK - 1, 1], axis=2)[1],
    ]

    state, outputs = "", []
    by_chunk = zip(*(graph.split(term, [1] * chunks, axis=1) for term in terms), strict=True)
    for index, (update, recalled, reading, attention, writing, kept) in enumerate(by_chunk):
        if state:
            update = op("Sub", update, op("MatMul", recalled, state))
        output = op("MatMul", attention, update)
        outputs.append(op("Add", output, op("MatMul", reading, state)) if state else output)
        if index < chunks - 1:
            written = op("MatMul", writing, update)
            state = op("Add", op("Mul", state, kept), written) if state else written
    joined = graph.reshape(op("Transpose", op("Concat", *outputs, axis=1), perm=[1, 2, 0, 3]), 1, chunks * CHUNK, -1)
    return graph.split(joined, [length, chunks * CHUNK - length], axis=1)[0] if length % CHUNK else joined


def _inverse_of_one_plus(graph: Graph, matrix: Value) -> Value:
    """(I + A)⁻¹ for the strictly lower part A of `matrix`, by doubling the size of the inverted diagonal blocks.

    A power series takes as many products, but its terms blow up when keys are alike.
    """
    rows, columns = np.indices((CHUNK, CHUNK))

    def corners(block: int) -> Value:
        mask: ArrayLike = (rows // block == columns // block + 1) & (rows // block % 2 == 1)
        return graph.op("Mul", matrix, graph.number(mask))

    inverse = graph.op("Sub", graph.number(np.eye(CHUNK)), corners(1))
    for level in range(1, CHUNK.bit_length() - 1):
        correction = graph.op("MatMul", graph.op("MatMul", inverse, corners(2**level)), inverse)
        inverse = graph.op("Sub", inverse, correction)
    return inverse
