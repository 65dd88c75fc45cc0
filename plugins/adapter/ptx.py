"""Compilation of a specialization to PTX that TensorRT can launch. No GPU is required."""

import contextlib
import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from .compiled_kernel import DEFAULT_CONFIG, PTX_CAPABILITY, PTX_VERSION, SHORT_TYPE_NAMES, CompiledKernel
from .op import Specialization

MAX_SHARED_BYTES = 48 * 1024  # more requires an opt-in that TensorRT does not guarantee
WARP_SIZE = 32
ALIGNMENT_BYTES = 16


class SharedMemoryError(ValueError):
    pass


def compile_candidates(plugin: Specialization) -> list[CompiledKernel]:
    """Compile the default launch configuration of `plugin`, then each alternative within the shared memory limit."""
    candidates = [compile_ptx(plugin)]
    for config_name in plugin.launch.alternative_configs:
        with contextlib.suppress(SharedMemoryError):
            candidates.append(compile_ptx(plugin, config_name))
    return candidates


def compile_ptx(plugin: Specialization, config_name: str = DEFAULT_CONFIG) -> CompiledKernel:
    """Compile the launch configuration `config_name` of `plugin`, for compute capability `PTX_CAPABILITY` or higher."""
    launch = plugin.launch.with_config(config_name)
    parameters = plugin.op.kernel.arg_names
    pointers = dict(zip(parameters, plugin.inputs + launch.outputs, strict=False))
    tensors = {name: spec for name, spec in pointers.items() if spec}
    omitted_pointers = {name: None for name, spec in pointers.items() if spec is None}
    signature = dict.fromkeys(parameters, "constexpr")
    signature |= {name: f"*{SHORT_TYPE_NAMES[spec.type_name]}" for name, spec in tensors.items()}
    # Triton vectorizes loads only from pointers with an alignment hint.
    alignments = {(parameters.index(name),): [["tt.divisibility", ALIGNMENT_BYTES]] for name in tensors}
    compiled = triton.compile(
        ASTSource(plugin.op.kernel, signature, constexprs={**omitted_pointers, **launch.constants}, attrs=alignments),
        target=GPUTarget("cuda", PTX_CAPABILITY, WARP_SIZE),
        options={**launch.compiler_options, "ptx_version": PTX_VERSION, "enable_fp_fusion": True},
    )
    if (shared_bytes := compiled.metadata.shared) > MAX_SHARED_BYTES:
        raise SharedMemoryError(
            f"{plugin.name} needs {shared_bytes} bytes of shared memory; the limit is {MAX_SHARED_BYTES}"
        )
    ptx = _strip_debug_info(compiled.asm["ptx"])
    ptx = _strip_scratch_parameters(ptx, len(tensors))
    ptx = re.sub(rf"\b{compiled.metadata.name}(?=\b|_param_)", plugin.name, ptx)
    if launch.max_registers:
        ptx = ptx.replace(".reqntid", f".maxnreg {launch.max_registers}\n.reqntid")
    return CompiledKernel(
        entry=plugin.name,
        ptx=ptx,
        grid=launch.grid,
        threads=launch.warps * WARP_SIZE,
        shared_bytes=shared_bytes,
        inputs=tuple(map(launch.to_operand, plugin.input_specs)),
        outputs=tuple(map(launch.to_operand, plugin.output_specs)),
        launch_shape=config_name,
        needs=launch.dependencies,
    )


def _strip_debug_info(ptx: str) -> str:
    """Remove line tables and comments from `ptx`; they would embed the build machine's file paths in every plan."""
    ptx = re.sub(r"^\s*\.section\s+\.debug_\w+\s*\{.*?\}", "", ptx, flags=re.MULTILINE | re.DOTALL)
    return re.sub(r"^[ \t]*\.(loc|file)\b.*\n|[ \t]*//.*", "", ptx, flags=re.MULTILINE)


def _strip_scratch_parameters(ptx: str, tensor_count: int) -> str:
    """Remove the scratch pointers that Triton appends to the entry: TensorRT passes only `tensor_count` pointers."""
    entry_match = re.search(r"\.entry\s+\w+\((.*?)\)", ptx, re.DOTALL)
    assert entry_match
    parameters = entry_match[1].split(",")
    ptx = ptx[: entry_match.start(1)] + ",".join(parameters[:tensor_count]) + "\n" + ptx[entry_match.end(1) :]
    for name in (parameter.split()[-1] for parameter in parameters[tensor_count:]):
        if re.search(rf"\b{name}\b", ptx):
            raise ValueError(f"a plugin kernel cannot use Triton's scratch memory, but its PTX reads {name}")
    return ptx
