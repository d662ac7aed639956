"""Runs prompts on ONNX Runtime. Nothing here knows of questions."""
