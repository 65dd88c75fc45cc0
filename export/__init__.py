"""Converts a checkpoint to a validated engine: networks, fusion, ONNX export, builders and parity checks."""
