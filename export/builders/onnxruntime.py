"""The ONNX Runtime builder. That backend runs the exported standard-op graph unchanged."""

from runtime.backends.onnxruntime import get_gpu_install_hint, probe_installation
from runtime.environment import import_optional, is_installed
from runtime.errors import BackendError
from runtime.gpu import Gpu
from runtime.manifest import BuildConfig

from ..graph_files import STANDARD_GRAPH
from .base import Builder, BuildInputs, BuildStrategy


class BackendBuilder(Builder):
    engine_file = STANDARD_GRAPH
    strategies = (BuildStrategy("onnxruntime", graph_file=STANDARD_GRAPH),)
    needs_gpu = False

    def select_gpu(self, gpu: Gpu | None) -> Gpu | None:
        return gpu if gpu and probe_installation().has_gpu_build else None

    def check_software(self, strategy: BuildStrategy, gpu: Gpu | None) -> None:
        if self.select_gpu(gpu):
            import_optional("cupy")
        elif gpu and is_installed("onnxruntime-gpu"):
            raise BackendError(f"onnxruntime-gpu is installed and cannot be used: {get_gpu_install_hint()}")

    def build(self, inputs: BuildInputs, config: BuildConfig) -> None:
        """Do nothing: the exported graph is the engine."""
