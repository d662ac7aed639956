"""CPU kernels for unpadded input of any length, in memory that grows linearly."""

from collections.abc import Callable

from d3_export.graph import MICROSOFT, Value
from d3_export.kernels.base import Kernels
from d3_export.kernels.masks import build_causal_bias
from d3_export.parameters import Heads

_CHUNK_ROWS = 400  # a chunk's activations stay in the processor's cache
_LONGEST_PLAIN_ATTENTION = 800  # tokens; from here on chunks of queries are as fast
_MAX_SHORT_QUERIES = 128  # for so few, preparing the keys for scoring costs more than it saves
# Queries of one key head that are scored at once. With fewer than the head's size, sums would depend on the threads.
_SCORED_ROWS = 512
_TILED_QUERIES = 4096  # a run can stop only between nodes, so none may take long
_WIDEST_TILED_HEAD = 96  # for wider ones, the products outweigh the passes over the scores


class AnyLengthKernels(Kernels):
    def by_rows(self, function: Callable[..., Value], *inputs: Value) -> Value:
        def chunk(start: Value, end: Value) -> Value:
            return function(*(self.rows(x, start, end) for x in inputs))

        return self._in_chunks(self.graph.length(inputs[0], 1), _CHUNK_ROWS, chunk)

    def attend(self, query: Value, key: Value, value: Value, heads: Heads, causal: bool = False) -> Value:
        """The queries belong to the last of the keys' tokens."""
        graph = self.graph
        query_count, key_count = graph.length(query, 1), graph.length(key, 1)

        def attend_short() -> Value:
            bias = [build_causal_bias(graph, graph.op("Sub", key_count, query_count), key_count)] if causal else []
            return self.plain_attention(query, key, value, heads, *bias)

        def attend_long() -> Value:
            if heads.size <= _WIDEST_TILED_HEAD and heads.queries == heads.keys and not causal:
                return self._tiled_attention(query, key, value, heads)
            return self._scored_attention(query, key, value, heads, causal)

        has_many_keys = graph.op("Greater", key_count, graph.constant([_LONGEST_PLAIN_ATTENTION]))
        has_many_queries = graph.op("Greater", query_count, graph.constant([_MAX_SHORT_QUERIES]))
        return graph.branch(graph.op("And", has_many_keys, has_many_queries), attend_long, attend_short)

    def _tiled_attention(self, query: Value, key: Value, value: Value, heads: Heads) -> Value:
        def chunk(start: Value, end: Value) -> Value:
            inputs = (self.rows(query, start, end), key, value)
            return self.graph.op(f"{MICROSOFT}.MultiHeadAttention", *inputs, num_heads=heads.keys)

        return self._in_chunks(self.graph.length(query, 1), _TILED_QUERIES, chunk)

    def _scored_attention(self, query: Value, key: Value, value: Value, heads: Heads, causal: bool) -> Value:
        """Key heads come first in every tensor, so that a thread keeps to its own heads' data from node to node."""
        graph, group, length = self.graph, heads.queries // heads.keys, self.graph.length(query, 1)
        offset = graph.op("Sub", graph.length(key, 1), length)

        def by_key_head(x: Value, width: int) -> Value:
            x = graph.op("Transpose", graph.reshape(x, -1, heads.keys, width * heads.size), perm=[1, 0, 2])
            return graph.reshape(x, heads.keys, -1, heads.size)

        # Query heads that share a key head pass as extra tokens, so keys and values need no repeating.
        query, key, value = by_key_head(query, group), by_key_head(key, 1), by_key_head(value, 1)
        score, keys = self.products.scorer(query, key, heads)

        def chunk(start: Value, end: Value) -> Value:
            own = self.rows(query, *(graph.op("Mul", edge, graph.constant([group])) for edge in (start, end)))
            if causal:
                start, end = graph.op("Add", start, offset), graph.op("Add", end, offset)
                first, last_axis = graph.constant([0]), graph.constant([2])
                scores = score(own, *(graph.op("Slice", x, first, end, last_axis) for x in keys))
                scores, seen = (
                    graph.op("Add", scores, self._causal_bias(start, end, group)),
                    self.rows(value, first, end),
                )
            else:
                scores, seen = score(own, *keys), value
            mixed = graph.reshape(graph.op("MatMul", graph.op("Softmax", scores), seen), 0, -1, group * heads.size)
            return graph.reshape(graph.op("Transpose", mixed, perm=[1, 0, 2]), 1, -1, heads.queries * heads.size)

        with graph.scope("scores"):
            return self._in_chunks(length, _SCORED_ROWS // group, chunk)

    def _causal_bias(self, start: Value, end: Value, group: int) -> Value:
        """[group rows for each query from `start` to `end`, end]: hides the keys that follow a query."""
        graph, bias = self.graph, build_causal_bias(self.graph, start, end)
        return graph.op(
            "Flatten", graph.op("Tile", graph.reshape(bias, 0, 1, -1), graph.constant([1, group, 1])), axis=2
        )

    def _in_chunks(self, rows: Value, most: int, chunk: Callable[[Value, Value], Value]) -> Value:
        """Joins `chunk(start, end)` over equal chunks: a short last one would read all the weights for a few rows."""
        graph = self.graph
        count = graph.op("Div", graph.op("Add", rows, graph.constant([most - 1])), graph.constant([most]))

        def step(index: Value) -> list[Value]:
            edges = (index, graph.op("Add", index, graph.constant([1])))
            return [chunk(*(graph.op("Div", graph.op("Mul", edge, rows), count) for edge in edges))]

        return graph.join_over(count, step)

    def rows(self, x: Value, start: Value, end: Value) -> Value:
        """Gather, not Slice, as only Gather copies on several threads."""
        graph = self.graph
        return graph.op(
            "Gather", x, graph.op("Range", graph.reshape(start), graph.reshape(end), graph.constant(1)), axis=1
        )
