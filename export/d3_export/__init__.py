"""Turns a Decision 3.0 checkpoint into a model folder, with numpy and onnx alone."""
