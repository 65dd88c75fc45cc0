"""`selective_scan_fn` against a token-by-token loop in float64, in each of its lowerings."""

import os
import re
import sys
from types import ModuleType

import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from benchmarks.driver import TOLERANCES, compute_relative_error, run_with_driver
from benchmarks.gpu_check.selective_scan import DRY_RUN_CASE, ScanCase, create_arguments
from benchmarks.sass import analyze_machine_code
from export.builders.tensorrt import build_plan
from lftrt.profiling.profiler import load_op_stages
from plugins.adapter.op import allocate_outputs
from plugins.adapter.ptx import compile_ptx
from plugins.adapter.torch_op import launch_eagerly, run_kernel
from plugins.mamba import Mamba, selective_scan_fn, substitute_mamba_imports, use_lowering
from tests.plugins.test_ptx import check_interface_rules
from tests.support.kernels import DEVICE, run_guarded
from tests.support.plugin_host import get_tensor_types

SM_COUNT = 132
SMALL_CASE = ScanCase(2, 2, 4, 3, 21, torch.float32, has_gate=True)


def scan_in_float64(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False):
    """Return y and the last state."""
    u, dt, A = u.double(), delta.double(), A.double()
    batch_size, channels, length = u.shape
    B, C = (x.double().reshape(batch_size, -1, A.shape[1], length) for x in (B, C))
    B, C = (x[:, torch.arange(channels) * x.shape[1] // channels] for x in (B, C))
    if delta_bias is not None:
        dt = dt + delta_bias[:, None]
    if delta_softplus:
        dt = torch.logaddexp(dt, torch.zeros_like(dt))
    state, outputs = 0, []
    for token in range(length):
        state = (dt[..., token, None] * A).exp() * state + (dt * u)[..., token, None] * B[..., token]
        outputs.append((state * C[..., token]).sum(-1))
    y = torch.stack(outputs, -1) + (0 if D is None else D[:, None] * u)
    return (y if z is None else y * z.double() / (1 + (-z.double()).exp())), state


def check_scan(arguments):
    y, state = selective_scan_fn(**arguments, return_last_state=True)
    expected_y, expected_state = scan_in_float64(**arguments)
    assert (y.shape, y.dtype, state.shape) == (expected_y.shape, arguments["u"].dtype, expected_state.shape)
    assert y.is_contiguous() and state.dtype == torch.float32
    assert compute_relative_error(y, expected_y) < (TOLERANCES | {torch.bfloat16: 1e-2})[y.dtype]
    assert compute_relative_error(state, expected_state) < TOLERANCES[torch.float32]


def omit_optional_arguments(arguments):
    return {name: arguments[name] for name in ("u", "A", "B", "C")} | {"delta": arguments["delta"].abs() / 20}


@given(
    sizes=st.tuples(*[st.integers(1, limit) for limit in (2, 3, 3, 20, 150)]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    has_options=st.booleans(),
    ungrouped_names=st.sets(st.sampled_from("BC")),
)
def test_cpu_scan_matches_loop(sizes, dtype, has_options, ungrouped_names):
    batch_size, groups, group_size, states, length = sizes
    arguments = create_arguments(ScanCase(batch_size, groups, groups * group_size, states, length, dtype, True))
    arguments |= {name: arguments[name][:, 0] for name in ungrouped_names}
    check_scan(arguments if has_options else omit_optional_arguments(arguments))


def test_autocast_does_not_reduce_precision():
    with torch.autocast("cpu"):
        check_scan(create_arguments(SMALL_CASE))


@pytest.mark.parametrize(
    "case",
    [
        ScanCase(2, 2, 4, 2, 104, has_gate=True),  # eight-token tiles, and a short last chunk
        ScanCase(1, 1, 3, 19, 6, torch.float32),  # two lanes, with a surplus state
        ScanCase(30, 3, 9, 1, 3),  # one-token tiles, in several programs
    ],
    ids=lambda case: case.label,
)
def test_kernels_match_loop_within_bounds(case):
    """`run_guarded` also checks that every output is written."""
    with use_lowering(run_guarded, SM_COUNT):
        check_scan(create_arguments(case))


@pytest.mark.parametrize("lowering", [launch_eagerly, run_kernel])
def test_torch_lowerings_accept_views_and_mixed_dtypes(lowering):
    arguments = omit_optional_arguments(create_arguments(ScanCase(1, 1, 2, 2, 100), DEVICE))
    arguments["u"] = F.pad(arguments["u"].flatten(), (1, 0))[1:].view(1, 2, 100)  # contiguous, but misaligned
    arguments["B"] = arguments["B"].float().mT.contiguous().mT
    with use_lowering(lowering, SM_COUNT):
        y = selective_scan_fn(**arguments)
    assert compute_relative_error(y, scan_in_float64(**{k: v.cpu() for k, v in arguments.items()})[0]) < 3e-3


def check_ptx_results():
    with use_lowering(run_with_driver, SM_COUNT):
        check_scan(create_arguments(DRY_RUN_CASE))
        check_scan(create_arguments(ScanCase(2, 1, 3, 19, 5, torch.float32)))


@pytest.mark.gpu
def test_ptx_matches_loop(run_in_fresh_process):
    run_in_fresh_process(check_ptx_results)


def check_ptx_rules():
    plugins = []

    def record_launch(op, *tensors, **options):
        plugins.append(op.specialize(*tensors, **options))
        return allocate_outputs(op, *tensors, **options)

    with use_lowering(record_launch, SM_COUNT):
        selective_scan_fn(**create_arguments(ScanCase(1, 4, 256, 16, 1024), "meta"))
    assert [load_op_stages()[plugin.op.name] for plugin in plugins] == ["scan"] * 3
    kernel, machine_code = compile_ptx(plugins[-1]), analyze_machine_code(plugins[-1], 90)
    check_interface_rules([kernel])
    assert (kernel.shared_bytes, machine_code.spilled_bytes) == (0, 0)
    # The special-function units take eight issue slots per exponential, and should be the bottleneck.
    loop = machine_code.longest_loop
    assert len(loop) < 8 * sum(opcode.startswith("MUFU") for opcode in loop)
    assert all(".128" in opcode for opcode in loop if opcode.startswith(("LDG", "STG")))


def test_last_pass_is_vectorized_without_spills(run_in_fresh_process):
    run_in_fresh_process(check_ptx_rules)


def test_gradients_match_loop():
    arguments = create_arguments(SMALL_CASE)
    arguments["C"] = arguments["B"]
    variables = [x.requires_grad_() for name, x in arguments.items() if name not in ("C", "delta_softplus")]

    def compute_gradients(y, state):
        return torch.autograd.grad(y.mul_(2).square().sum() + state.sin().sum(), variables)

    gradients = compute_gradients(*selective_scan_fn(**arguments, return_last_state=True))
    for gradient, expected in zip(gradients, compute_gradients(*scan_in_float64(**arguments)), strict=True):
        assert compute_relative_error(gradient, expected) < TOLERANCES[torch.float32]


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("A", torch.ones(4, 3, dtype=torch.complex64), TypeError, "A must be a float32.* got torch.complex64"),
        ("delta", None, TypeError, "delta must be .* got NoneType"),
        ("B", torch.ones(4, 3), NotImplementedError, "time-invariant B"),
        ("C", torch.ones(2, 3, 3, 21), ValueError, "C's 3 groups must divide u's 4 channels"),
        ("B", torch.ones(2, 21, 3), ValueError, r"B has shape \[2, 21, 3\], expected \[2, 3, 21\]"),
        ("D", torch.ones(1), ValueError, r"D has shape \[1\], expected \[4\]"),
        ("u", torch.ones(2, 4, 0), ValueError, "non-empty u"),
        ("z", torch.ones(2, 4, 21, device="meta"), ValueError, "z is on meta, but u is on cpu"),
    ],
)
def test_unsupported_arguments_raise(name, value, error, message):
    with pytest.raises(error, match=message):
        selective_scan_fn(**create_arguments(SMALL_CASE) | {name: value})


def test_block_matches_definition():
    torch.manual_seed(0)
    block, tokens = Mamba(6, d_state=3, d_conv=3, dt_rank=2, bias=True), torch.randn(2, 17, 6)
    layer_keys = [
        f"{layer}.{kind}" for layer in ("in_proj", "conv1d", "dt_proj", "out_proj") for kind in ("weight", "bias")
    ]
    assert set(block.state_dict()) == {"A_log", "D", "x_proj.weight", *layer_keys}
    x, z = block.in_proj(tokens).mT.chunk(2, 1)
    x = F.silu(block.conv1d(x)[..., :17])
    low_rank_delta, b, c = block.x_proj(x.mT).split([2, 3, 3], -1)
    delta = block.dt_proj(low_rank_delta).mT
    y, _ = scan_in_float64(x, delta, -block.A_log.exp(), b.mT, c.mT, block.D, z, delta_softplus=True)
    assert compute_relative_error(block(tokens), block.out_proj(y.mT.float())) < TOLERANCES[torch.float32]
    with pytest.raises(NotImplementedError, match="inference_params"):
        block(tokens, object())


def test_substitutes_hide_and_restore_installed_modules(monkeypatch):
    installed = {name: ModuleType(name) for name in ("mamba_ssm", "mamba_ssm.utils")}
    for name, module in installed.items():
        monkeypatch.setitem(sys.modules, name, module)
    with pytest.raises(ImportError, match=r"mamba_ssm\.utils"), substitute_mamba_imports():
        import mamba_ssm.ops.selective_scan_interface

        assert mamba_ssm.ops.selective_scan_interface.selective_scan_fn is selective_scan_fn
        import mamba_ssm.utils
    assert {name: module for name, module in sys.modules.items() if name.startswith("mamba")} == installed
    assert "selective_scan_cuda" not in sys.modules


def test_substitutes_do_not_hide_users_mamba_file(tmp_path, monkeypatch):
    (tmp_path / "mamba.py").write_text("from mamba_ssm import Mamba as Block")
    with substitute_mamba_imports():
        monkeypatch.syspath_prepend(tmp_path)
        import mamba
    sys.modules.pop("mamba", None)
    assert mamba.Block is Mamba


def test_extension_substitutes_match_loop():
    with substitute_mamba_imports():
        import causal_conv1d_cuda
        import selective_scan_cuda
        import selective_scan_cuda_oflex
        from mamba import selective_scan_cuda_core_forward

    arguments = create_arguments(SMALL_CASE._replace(dtype=torch.float16))
    *tensors, z, bias = (arguments[name] for name in ("u", "delta", "A", "B", "C", "D", "z", "delta_bias"))
    _, states, gated = selective_scan_cuda.fwd(*tensors, z, bias, True)
    expected_gated, expected_state = scan_in_float64(**arguments)
    assert compute_relative_error(gated, expected_gated) < TOLERANCES[torch.float16]
    assert compute_relative_error(states[:, :, -1, 1::2], expected_state) < TOLERANCES[torch.float32]
    y, _ = selective_scan_cuda_oflex.fwd(*tensors, bias, True, 1, True)
    assert compute_relative_error(y, scan_in_float64(**arguments | {"z": None})[0]) < TOLERANCES[torch.float32]
    assert torch.equal(selective_scan_cuda_core_forward(*tensors, bias, True, 1)[0], y.half())
    delayed = causal_conv1d_cuda.causal_conv1d_fwd(y, torch.tensor([[1.0, 0.0]] * 4), None, None, False)
    assert torch.equal(delayed, F.pad(y, (1, -1)))
    with pytest.raises(NotImplementedError, match="backward"):
        selective_scan_cuda.bwd()


def read_examples(pytestconfig):
    page = (pytestconfig.rootpath / "docs/selective_scan.md").read_text()
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)


def compute_expected_output(namespace):
    """Run the example's model in FP32 on the float64 loop."""
    namespace["selective_scan_fn"] = lambda *arguments, **keywords: scan_in_float64(*arguments, **keywords)[0].float()
    with torch.no_grad():
        return namespace["model"].float()(namespace["image"].float())


@pytest.fixture(scope="module")
def standard_example(pytestconfig, tmp_path_factory):
    """Run the manual's standard ONNX export on a smaller image. Return its variables, and the graph's path.

    As in the manual, the chunks need no padding, which is the case that TensorRT-RTX's builder is sensitive to.
    """
    torch.manual_seed(0)
    definition, model, export, *_, substitution = read_examples(pytestconfig)
    graph_file = tmp_path_factory.mktemp("example") / "model.onnx"
    model, export = (
        model.replace("64", "8").replace("160, 160", "16, 24"),
        export.replace("model.onnx", str(graph_file)),
    )
    exec(definition + model + export + substitution, namespace := {})
    return namespace, graph_file


def test_documented_standard_export_matches_loop(standard_example):
    namespace, graph_file = standard_example
    onnx.checker.check_model(graph_file, full_check=True)
    scans = [node for node in onnx.load(graph_file).graph.node if node.op_type == "Scan"]
    states = [onnx.helper.get_node_attr_value(node, "body").input[0] for node in scans]
    assert [state.type.tensor_type.elem_type for state in states] == [onnx.TensorProto.FLOAT] * 3
    (y,) = onnxruntime.InferenceSession(graph_file).run(None, {"image": namespace["image"].numpy()})
    assert compute_relative_error(torch.tensor(y), compute_expected_output(namespace)) < 3e-3


@pytest.mark.rtx
def test_documented_standard_export_builds(standard_example, run_in_fresh_process):
    _, graph_file = standard_example
    assert run_in_fresh_process(build_plan, graph_file, "tensorrt_rtx")[1:4] == b"trt"


def export_plugin_example(examples, output_directory):
    os.chdir(output_directory)
    torch.manual_seed(0)
    definition, model, _, export, *_ = examples
    model = model.replace("SS2D(64)", "SS2D(2, states=2)").replace("64, 160, 160", "2, 9, 11")
    exec(definition + model + export, namespace := {})
    check_interface_rules(namespace["kernels"])
    return namespace["kernels"]


def test_documented_plugin_export_has_three_kernels(pytestconfig, run_in_fresh_process, tmp_path):
    kernels = run_in_fresh_process(export_plugin_example, read_examples(pytestconfig), tmp_path)
    graph = onnx.load(tmp_path / "plugins_native.onnx").graph
    tensor_types = get_tensor_types(graph)
    for node, kernel in zip((node for node in graph.node if node.domain), kernels, strict=True):
        assert onnx.helper.get_node_attr_value(node, "ptx").decode() == kernel.ptx
        assert [tensor_types[name] for name in (*node.input, *node.output)] == [
            (operand.dtype, operand.shape) for operand in kernel.operands
        ]
    assert len(kernels) == 3
