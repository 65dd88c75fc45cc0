"""One C++ TensorRT plugin that launches any kernel's PTX (`plugin.cpp`), and the ONNX graph for it (`graph.py`)."""
