"""A model for Triton Inference Server's Python backend. It serves `bundle`, and any `rig.json`, in its directory."""

import os
from pathlib import Path
from typing import Any

import triton_python_backend_utils as backend

from runtime import Engine, InputError


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        directory = Path(arguments["model_repository"])
        rig = directory / "rig.json"
        self._engine = Engine(
            directory / "bundle",
            device=int(arguments["model_instance_device_id"]),
            rig=rig if os.path.lexists(rig) else None,  # a broken link is an error
            unrelated_frames=True,  # no client's result may depend on another's request
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._run_request(request) for request in requests]

    def _run_request(self, request: Any) -> Any:
        try:
            result = self._engine(backend.get_input_tensor_by_name(request, "frame").as_numpy())
        except InputError as error:
            return backend.InferenceResponse(error=backend.TritonError(str(error), backend.TritonError.INVALID_ARG))
        return backend.InferenceResponse([backend.Tensor("result", result)])

    def finalize(self) -> None:
        self._engine.close()
