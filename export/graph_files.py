"""The file names of an export's ONNX graphs and kernels."""

STANDARD_GRAPH = "model.onnx"  # standard ops only, for any machine
PLUGIN_GRAPH = "plugins.onnx"  # one plugin node per kernel
LINEAR_PLUGIN_GRAPH = "plugins_linear.onnx"  # the same, with no tensor in TensorRT's DHWC8 format
NATIVE_GRAPH = "plugins_native.onnx"  # the same for the native plugin library, with each kernel's PTX in its node
CANDIDATES_FILE = "plugins.json"  # the PTX of those graphs' kernels, in each of their launch configurations
