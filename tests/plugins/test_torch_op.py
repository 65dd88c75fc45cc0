"""The steps of an AOTInductor export that need no GPU."""

import importlib.util
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from export.models import find_model
from export.target import Target
from plugins.adapter.torch_op import create_tuned_lowering
from tests.plugins.op_calls import H100_SM_COUNT, create_random_network, select_one_per_op
from tests.support.networks import create_signature, list_specializations


def check_mutated_pointers(model_name, network, plugins):
    """Check that PyTorch finds exactly the output pointers mutated. If its analysis fails, it clones every input."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    model = find_model(model_name)
    inputs = tuple(map(torch.zeros, create_signature(network, 1, model.tile, model.tile).inputs.values()))
    lowering = create_tuned_lowering(
        {plugin.name: name for plugin in plugins for name in plugin.launch.alternative_configs}
    )
    program = torch.export.export(model.fuse(network, Target(torch.float16, lowering, H100_SM_COUNT)), inputs)
    graph = program.run_decompositions({}, decompose_custom_triton_ops=True).graph
    mutated = {
        (kernel_side_table.get_kernel(node.kwargs["kernel_idx"]).fn.__name__, *node.kwargs["tensors_to_clone"])
        for node in graph.nodes
        if "kernel_idx" in node.kwargs
    }
    expected = set()
    for plugin in plugins:
        pointers = zip(plugin.op.kernel.arg_names[len(plugin.inputs) :], plugin.launch.outputs, strict=False)
        expected.add((plugin.op.kernel.__name__, *(name for name, spec in pointers if spec)))
    assert mutated == expected


def check_copied_source(plugin, output_directory):
    """Check that Inductor's copy of the kernel's source is complete: Triton's front end resolves every name in it."""
    from torch._higher_order_ops.triton_kernel_wrap import generate_ttir
    from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code as get_source

    kernel, path = plugin.op.kernel, output_directory / f"{plugin.name}.py"
    path.write_text(f"import triton\nimport triton.language as tl\n@triton.jit\n{get_source(kernel)}")
    module_spec = importlib.util.spec_from_file_location(plugin.name, path)
    module_spec.loader.exec_module(module := importlib.util.module_from_spec(module_spec))
    tensors = [spec and torch.empty(1, dtype=spec.dtype) for spec in plugin.inputs + plugin.launch.outputs]
    arguments = dict(zip(kernel.arg_names, tensors, strict=False)) | plugin.launch.constants
    ttir, _ = generate_ttir(getattr(module, kernel.__name__), arguments, {})
    assert f"@{kernel.__name__}(" in str(ttir)


def check_inductor_export(output_directory):
    triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    for model_name in ("l2fmamba_x4", "lfamf_7x7"):
        network = create_random_network(model_name)
        plugins = list_specializations(model_name, network, torch.float16, H100_SM_COUNT)
        check_mutated_pointers(model_name, network, plugins)
        for plugin in select_one_per_op(plugins):
            check_copied_source(plugin, output_directory)


def test_inductor_traces_every_kernel(run_in_fresh_process, tmp_path):
    run_in_fresh_process(check_inductor_export, tmp_path)
