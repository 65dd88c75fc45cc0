"""Builds an AOTInductor package with the same kernels as the plugins. Only this backend needs PyTorch to build."""

import os
import shutil

from runtime.environment import import_optional
from runtime.errors import BackendError
from runtime.gpu import Gpu
from runtime.manifest import BuildConfig

from .base import Builder, BuildInputs, BuildStrategy


class BackendBuilder(Builder):
    engine_file = "engine.pt2"
    strategies = (BuildStrategy("torch", has_kernels=True),)
    precisions = ("fp32", "fp16")

    def check_software(self, strategy: BuildStrategy, gpu: Gpu | None) -> None:
        torch = import_optional("torch")
        if not torch.cuda.is_available():
            raise BackendError(f"PyTorch {torch.__version__} cannot use the GPU; install its build for your CUDA")
        import_optional("triton")
        import_optional("cupy")
        from torch.utils import cpp_extension

        if cpp_extension.CUDA_HOME is None:
            raise BackendError("AOTInductor needs the CUDA toolkit's headers; install it, or set CUDA_HOME to it")
        compiler = os.environ.get("CXX", "g++")
        if not shutil.which(compiler):
            raise BackendError(f"AOTInductor needs {compiler}, which is not on the PATH; install it")

    def build(self, inputs: BuildInputs, config: BuildConfig) -> None:
        import torch
        from torch._subclasses import FakeTensorMode

        from plugins.adapter.torch_op import create_tuned_lowering
        from runtime.backends.torch import use_inference_settings

        from ..target import Target

        fused = inputs.fuse(Target.from_platform(config, create_tuned_lowering(inputs.launch_configs))).cuda().eval()
        example_inputs = tuple(torch.zeros(shape, device="cuda") for shape in inputs.graph.inputs.values())
        with torch.no_grad():
            program = torch.export.export(fused, example_inputs)
            # torch.export runs with cuDNN disabled, and caches the convolutions' output strides for that case.
            # Inductor would compile those strides in, and then misread cuDNN's outputs.
            FakeTensorMode.cache_clear()
            try:
                with use_inference_settings():
                    package_path = str(inputs.directory / inputs.graph.file)
                    torch._inductor.aoti_compile_and_package(program, package_path=package_path)
            except Exception as error:  # each Inductor stage has its own exception type
                raise BackendError(f"AOTInductor failed: {error}") from error
