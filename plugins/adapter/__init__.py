"""Adapters from an op's declaration to a torch op, an ONNX node, PTX and a TensorRT plugin."""
