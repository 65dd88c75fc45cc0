"""Makes TensorRT's bindings importable without its full libraries, which only NVIDIA's package index serves."""

import importlib.util
import subprocess
from pathlib import Path

BUILDER_SYMBOLS = """createNvOnnxParser_INTERNAL createNvOnnxParserRefitter_INTERNAL getNvOnnxParserVersion
createInferBuilder_INTERNAL getBuilderPluginRegistry initLibNvInferPlugins"""


def find_lean_library():
    return next(Path(importlib.util.find_spec("tensorrt_lean_libs").origin).parent.glob("libnvinfer_lean.so.*"))


def create_stub_libraries(directory):
    """Write stub libraries and a `tensorrt` package into `directory`.

    libnvinfer is a link to the lean runtime, which has the real plugin registry, but no builder or parser.
    """
    lean_library = find_lean_library()
    suffix = lean_library.suffix
    (directory / f"libnvinfer.so{suffix}").symlink_to(lean_library)
    stubs = "".join(f"void* {symbol}() {{ return 0; }}\n" for symbol in BUILDER_SYMBOLS.split())
    for library, source in ((f"libnvonnxparser.so{suffix}", stubs), (f"libnvinfer_plugin.so{suffix}", "")):
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", directory / library], input=source, text=True, check=True)
    package = directory / "tensorrt"
    package.mkdir()
    (package / "__init__.py").write_text("from tensorrt_bindings import *\nfrom tensorrt_bindings import __version__")
    (package / "plugin.py").write_text("from tensorrt_bindings.plugin import *")
