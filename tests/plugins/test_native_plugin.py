"""The native plugin library, in the real registry of TensorRT's lean runtime, and the C++ example.

TENSORRT_INCLUDE must hold the headers of that runtime's major version. Whatever loads the library runs in a fresh
process, so a crash fails the test.
"""

import contextlib
import ctypes
import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from export.builders import plugin_library
from lftrt.cli.main import main
from plugins.adapter.compiled_kernel import read_compiled_kernels
from plugins.native.graph import OP_TYPE, write_native_graph
from runtime import BackendError
from tests.support.bindings import create_stub_libraries, find_lean_library
from tests.support.plugin_host import (
    PluginCallError,
    PluginHost,
    convert_attributes,
    get_include_flags,
    get_tensor_types,
)

# output[i] = input[i], for a block of four threads.
COPY_PTX = b""".version 7.8
.target sm_80
.address_size 64
.visible .entry copy(
\t.param .u64 copy_param_0,
\t.param .u64 copy_param_1
)
{
\t.reg .b32 %r<3>;
\t.reg .b64 %rd<6>;
\tld.param.u64 %rd1, [copy_param_0];
\tld.param.u64 %rd2, [copy_param_1];
\tmov.u32 %r1, %tid.x;
\tmul.wide.u32 %rd3, %r1, 4;
\tadd.s64 %rd4, %rd1, %rd3;
\tadd.s64 %rd5, %rd2, %rd3;
\tld.global.b32 %r2, [%rd4];
\tst.global.b32 [%rd5], %r2;
\tret;
}"""
COPY_INPUTS = [("float32", (4,))]


def pack_integers(*values):
    return np.array(values, np.int32).tobytes()


def make_copy_fields(**changes):
    """Return the copy kernel's fields. Each change is (type, bytes), or None to leave the field out."""
    fields = {
        "entry": ("char", b"copy"),
        "ptx": ("char", COPY_PTX),
        "inputs": ("char", b"float32 LINEAR 4;"),
        "outputs": ("char", b"float32 LINEAR 4;"),
        "launch": ("int32", pack_integers(1, 1, 1, 4, 0)),
    }
    return [(name, *field) for name, field in (fields | changes).items() if field]


@pytest.fixture(scope="module")
def library(tmp_path_factory, tensorrt_headers):
    """The library, built through the CLI with warnings as errors."""
    output_directory = tmp_path_factory.mktemp("my library")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXXFLAGS", "-Wall -Wextra -Werror")
        assert main(["plugin-library", "-o", str(output_directory / "plugins.so")]) == 0
    return output_directory / "plugins.so"


@pytest.fixture(scope="module")
def native_graphs(plugin_graphs, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("native")
    for path in plugin_graphs.glob("*.onnx"):
        write_native_graph(path, read_compiled_kernels(plugin_graphs / "plugins.json"), output_directory / path.name)
    return sorted(output_directory.iterdir())


def load_library(host_library, library, loading="static"):
    host = PluginHost(host_library)
    assert OP_TYPE not in host.list_creators()
    if loading == "static":
        ctypes.CDLL(library)
    else:
        host.load_dynamically(library)
    assert OP_TYPE in host.list_creators()
    return host


def build_every_node(host_library, library, loading, graph_files):
    """Return the formats that the nodes' tensors were given."""
    host = load_library(host_library, library, loading)
    formats = set()
    for graph in (onnx.load(path).graph for path in graph_files):
        tensors = get_tensor_types(graph)
        for node in (node for node in graph.node if node.domain):
            attributes = convert_attributes(node)
            built = host.build_v3(node.op_type, [tensors[name] for name in node.input], attributes)
            expected = [tensors[name] for name in (*node.input, *node.output)]
            assert [(dtype, shape) for dtype, _, shape in built["tensors"]] == expected
            assert built["fields"] == [
                (name, kind, data[:-1] if kind == "char" else data) for name, kind, data in attributes
            ]
            formats |= {layout for _, layout, _ in built["tensors"]}
    return formats


@pytest.mark.parametrize("loading", ["static", "dynamic"])
def test_build_phase_of_every_node(run_in_fresh_process, host_library, library, native_graphs, loading):
    assert run_in_fresh_process(build_every_node, host_library, library, loading, native_graphs) == {"LINEAR", "DHWC8"}


MALFORMED_ATTRIBUTES = [
    *(({name: None}, f"'{name}' is missing") for name, *_ in make_copy_fields()),
    *(({name: (kind, None)}, f"'{name}' is empty") for name, kind, _ in make_copy_fields()),
    ({"ptx": ("char", b"")}, "'ptx' is empty"),
    ({"ptx": ("char", b"\0")}, "'ptx' is truncated"),
    ({"ptx": ("int32", COPY_PTX)}, "expected a string"),
    ({"ptx": ("char", COPY_PTX.replace(b".u64 copy_param_1", b".b8 copy_param_1[999]"))}, "expected a pointer"),
    ({"entry": ("char", b"other")}, "has no entry 'other'"),
    ({"launch": ("float32", pack_integers(1, 1, 1, 4, 0))}, "expected a list of 32-bit integers"),
    ({"launch": ("int32", pack_integers(1, 1, 1, 4, 0, 0))}, "must have 5 integers"),
    ({"launch": ("int32", pack_integers(1, 0, 1, 4, 0))}, "must have 5 integers"),
    ({"launch": ("int32", pack_integers(1, 1, 1, 4, -1))}, "must have 5 integers"),
    ({"outputs": ("char", b"float32 LINEAR 4;" * 2)}, "has 2 parameters; expected a pointer for each of 3"),
    ({"inputs": ("char", b"float32 LINEAR 2 2;")}, r"has shape [4]; expected [2, 2]"),
    *(
        ({"outputs": ("char", text)}, "expected tensors such as")
        for text in (
            b";",
            b"int8 LINEAR 4;",
            b"float32 CHW4 4;",
            b"float32 LINEAR;",
            b"float32 LINEAR -4;",
            b"float32 LINEAR 4x4;",
            b"float32 LINEAR 99999999999999999999;",
            b"float32 LINEAR" + b" 1" * 9 + b";",
        )
    ),
]


def build_malformed_nodes(host_library, library):
    host = load_library(host_library, library)
    host.build_v3(OP_TYPE, COPY_INPUTS, make_copy_fields())
    for changes, _ in MALFORMED_ATTRIBUTES:
        with pytest.raises(PluginCallError):
            host.build_v3(OP_TYPE, COPY_INPUTS, make_copy_fields(**changes))
    with pytest.raises(PluginCallError):
        host.build_v3(OP_TYPE, COPY_INPUTS * 2, make_copy_fields())


def test_malformed_attributes_are_errors(run_in_fresh_process, host_library, library, capfd):
    run_in_fresh_process(build_malformed_nodes, host_library, library)
    errors = re.findall(r"\[E\] LftrtKernel: (.*)", capfd.readouterr().err)
    expected = [*(message for _, message in MALFORMED_ATTRIBUTES), "has 2 inputs and 1 outputs; expected 1 and 1"]
    for error, message in zip(errors, expected, strict=True):
        assert message in error


def load_corrupt_plans(host_library, library):
    host = load_library(host_library, library)
    built = host.build_v3(OP_TYPE, COPY_INPUTS, make_copy_fields())
    fields = built["fields"]
    host.load_v3(OP_TYPE, built, input_count=1)

    truncated = [fields[:count] for count in range(len(fields))]
    for name, kind, data in fields:
        truncated += [make_copy_fields(**{name: (kind, data[:length])}) for length in range(len(data))]
    for stored in truncated:
        with pytest.raises(PluginCallError):
            host.load_v3(OP_TYPE, built | {"fields": stored}, input_count=1)
    for output in (("float16", "LINEAR", (4,)), ("float32", "DHWC8", (4,)), ("float32", "LINEAR", (8,))):
        with pytest.raises(PluginCallError, match="onShapeChange"):
            host.load_v3(OP_TYPE, built | {"tensors": [built["tensors"][0], output]}, input_count=1)

    # A changed byte may leave a valid plugin, so this only requires that the process survives.
    generator = random.Random(0)
    for name, kind, data in generator.choices(fields, k=500):
        changed = bytearray(data)
        changed[generator.randrange(len(data))] = generator.randrange(256)
        with contextlib.suppress(PluginCallError):
            host.build_v3(OP_TYPE, COPY_INPUTS, make_copy_fields(**{name: (kind, bytes(changed))}))


@pytest.mark.gpu
def test_truncated_plan_is_an_error(run_in_fresh_process, host_library, gpu_plugin_library):
    run_in_fresh_process(load_corrupt_plans, host_library, gpu_plugin_library)


def run_copy_kernel(host_library, library, loading):
    import cupy

    host = load_library(host_library, library, loading)
    built = host.build_v3(OP_TYPE, COPY_INPUTS, make_copy_fields())
    enqueue = host.load_v3(OP_TYPE, built, input_count=1)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source, output = cupy.arange(4, dtype=np.float32), cupy.zeros(4, np.float32)
        stream.begin_capture()  # TensorRT may capture a plugin's very first launch
        enqueue([source.data.ptr, output.data.ptr], stream.ptr)
        graph = stream.end_capture()
        assert output.get().tolist() == [0, 0, 0, 0]
        graph.launch()
        assert output.get().tolist() == [0, 1, 2, 3]

        with pytest.raises(PluginCallError):
            enqueue([source.data.ptr + 4, output.data.ptr], stream.ptr)
        too_many_threads = make_copy_fields(launch=("int32", pack_integers(1, 1, 1, 4096, 0)))
        with pytest.raises(PluginCallError):
            host.load_v3(OP_TYPE, built | {"fields": too_many_threads}, 1)([source.data.ptr] * 2, stream.ptr)
        invalid_ptx = make_copy_fields(ptx=("char", COPY_PTX.replace(b".version", b".nonsense")))
        with pytest.raises(PluginCallError, match="onShapeChange"):
            host.load_v3(OP_TYPE, built | {"fields": invalid_ptx}, 1)


@pytest.mark.gpu
def test_launch_and_driver_errors(run_in_fresh_process, host_library, gpu_plugin_library, capfd):
    for loading in ("static", "dynamic"):  # a loop, so that the fixture compiles the library once
        run_in_fresh_process(run_copy_kernel, host_library, gpu_plugin_library, loading)
        errors = capfd.readouterr().err
        assert re.search(r"not aligned to 16.*cuLaunchKernel failed.*cu\w+ failed with status 218", errors, re.DOTALL)


def list_creators_after_loading(host_library, library):
    host = PluginHost(host_library)
    ctypes.CDLL(library)
    return host.list_creators()


def test_other_major_version_is_not_registered(run_in_fresh_process, host_library, tmp_path, monkeypatch, capfd):
    headers = shutil.copytree(os.environ["TENSORRT_INCLUDE"], tmp_path / "include")
    with (headers / "NvInferVersion.h").open("a") as file:
        file.write("\n#undef NV_TENSORRT_MAJOR\n#define NV_TENSORRT_MAJOR 99\n")
    monkeypatch.setenv("TENSORRT_INCLUDE", str(headers))
    plugin_library.compile_library(tmp_path / "plugins.so")
    assert OP_TYPE not in run_in_fresh_process(list_creators_after_loading, host_library, tmp_path / "plugins.so")
    assert "this library is for TensorRT 99" in capfd.readouterr().err


def load_through_runtime(library, copy):
    import tensorrt as trt

    from runtime.backends.tensorrt import load_plugin_library

    with pytest.raises(BackendError, match=r"cannot be loaded.*lftrt rebuild"):
        load_plugin_library(Path(__file__))
    load_plugin_library(library)
    load_plugin_library(copy)  # a second bundle's
    return [field.name for field in trt.get_plugin_registry().get_creator(OP_TYPE, "1", "").field_names]


@pytest.mark.bindings
def test_runtime_loads_the_library_through_the_bindings(run_with_bindings, library, tmp_path):
    copy = Path(shutil.copy(library, tmp_path))
    assert run_with_bindings(load_through_runtime, library, copy) == [name for name, *_ in make_copy_fields()]


def test_command_replaces_only_its_own_library(library, tmp_path, capsys):
    other_file = tmp_path / "notes.so"
    other_file.write_text("LftrtKernel getCreators")
    assert main(["plugin-library", "-o", str(other_file)]) == 1
    assert "add --overwrite" in capsys.readouterr().err and other_file.read_text() == "LftrtKernel getCreators"
    assert main(["plugin-library", "-o", shutil.copy(library, tmp_path)]) == 0


@pytest.mark.parametrize(
    ("variables", "version_header", "message"),
    [
        ({"CXX": "no-such-compiler"}, None, "needs no-such-compiler, which is not on the PATH"),
        ({}, None, "headers, which were not found; install libnvinfer-headers-dev, or set TENSORRT_INCLUDE"),
        ({}, (8, 6), "version 8.6; install 10.3 or later"),
        ({}, (10, 3), "did not compile: .*NvInferRuntime.h"),
    ],
)
def test_command_reports_missing_prerequisites(
    set_header_version, tmp_path, monkeypatch, capsys, variables, version_header, message
):
    set_header_version(version_header)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["plugin-library", "-o", str(tmp_path / "out/plugins.so")]) == 1
    assert re.search(message, capsys.readouterr().err) and not list(tmp_path.glob("out/*"))


def test_example_compiles_and_reports_errors(pytestconfig, library, tmp_path):
    """It links to the lean runtime, CUDA's runtime, and stubs of the builder and the parser."""
    cudart = pytest.importorskip("cuda.pathfinder").load_nvidia_dynamic_lib("cudart").abs_path
    create_stub_libraries(tmp_path)
    libraries = [find_lean_library(), *tmp_path.glob("libnvonnxparser.so.*"), Path(cudart)]
    search_paths = [f"-Wl,-rpath,{path.parent}" for path in libraries]
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", *get_include_flags(), "-o", tmp_path / "run_plan"]
    source = pytestconfig.rootpath / "examples/run_plan.cpp"
    subprocess.run(["g++", *flags, source, *libraries, *search_paths, "-ldl"], check=True)

    (tmp_path / "truncated.plan").write_bytes(b"ftrt")
    for arguments, status, message in [
        ([], 2, "usage"),
        (["missing.plan", ".", "out", library], 1, "missing.plan"),
        (["truncated.plan", ".", "out", "missing.so"], 1, "missing.so"),
        (["truncated.plan", ".", "out", library], 1, "could not (create a CUDA stream|load truncated.plan)"),
    ]:
        completed = subprocess.run(["./run_plan", *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert completed.returncode == status and re.search(message, completed.stderr), completed.stderr
        assert "LftrtKernel" not in completed.stderr
