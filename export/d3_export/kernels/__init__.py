"""Kernel sets: each builds the network's operations from the ONNX operators that suit one runtime or device."""
