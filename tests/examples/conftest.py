import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def examples_venv():
    if not os.environ.get("EXAMPLES_VENV"):
        pytest.skip("needs GStreamer and Triton Inference Server: EXAMPLES_VENV, from `examples/install.sh VENV`")
    return Path(os.environ["EXAMPLES_VENV"]).absolute()
