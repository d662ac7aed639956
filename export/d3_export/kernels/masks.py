"""Biases that are added to attention scores to hide keys from queries."""

from d3_export.graph import Graph, Value

MASKED = -1e30


def build_key_bias(graph: Graph, mask: Value) -> Value:
    """[1, 1, 1, keys]: hides the keys where `mask` is 0."""
    return graph.reshape(graph.op("Mul", graph.op("Sub", graph.number(1), mask), graph.number(MASKED)), 0, 1, 1, -1)


def build_causal_bias(graph: Graph, start: Value, end: Value) -> Value:
    """[end - start, end]: for the queries from `start` to `end`, hides the keys that follow each."""
    shape = graph.op("Concat", graph.op("Sub", end, start), end, axis=0)
    first_hidden = graph.reshape(graph.op("Add", start, graph.constant([1])))
    return graph.op("Trilu", graph.op("Expand", graph.number(MASKED), shape), first_hidden)


def build_state_bias(graph: Graph, state_mask: Value, causal_bias: Value | None) -> Value:
    """[1, 1, tokens, tokens]: hides the question block from the state block, where `state_mask` is 1.

    With `causal_bias`, it hides each state token's successors instead.
    """
    return graph.op("Mul", graph.reshape(state_mask, 0, 1, -1, 1), causal_bias or build_key_bias(graph, state_mask))
