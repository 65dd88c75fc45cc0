"""The parts of the PyTorch backend's runner that need no GPU."""

from dataclasses import replace

import pytest
import torch

from runtime import BundleError
from runtime.backends import open_bundle
from runtime.backends.torch import BackendRunner, use_inference_settings
from runtime.manifest import Manifest


def test_inference_settings_enable_and_restore_cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    with use_inference_settings():
        assert torch.backends.cudnn.enabled
    assert not torch.backends.cudnn.enabled


def test_package_for_another_cpu_is_rejected(tiny_bundle):
    manifest = Manifest.read(tiny_bundle)
    versions = BackendRunner.get_versions("torch")
    assert "CPU instruction set" in versions
    versions["CPU instruction set"] = "x86_64-00000000"
    recipe = replace(manifest.recipe, backend="torch", library="torch", versions=versions)
    with pytest.raises(BundleError, match=r"built for CPU instruction set x86_64-00000000.*lftrt rebuild"):
        open_bundle(tiny_bundle, replace(manifest, recipe=recipe))
