"""Looks inside any ONNX file: a summary, listings, the checker and drawings. External weights are never read."""
