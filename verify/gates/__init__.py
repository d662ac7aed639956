"""One module a gate. Its `run(bench)` yields checks, and its `make_golden(bench)` returns its golden data."""

GOLDEN_GATES = ("prompt", "tokenizer", "decoder", "buckets", "end_to_end", "vision", "state_once")
USUAL_GATES = (
    *GOLDEN_GATES,
    "media_input",
    "cuda",
    "features",
    "int8",
    "int8_without_vnni",
    "exports",
    "portable",
    "mutation",
    "recorded",
    "trained",
)
