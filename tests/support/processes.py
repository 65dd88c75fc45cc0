"""Calls a function in a new process, where Triton compiles and a crash fails only one test."""

import multiprocessing
import multiprocessing.forkserver
import os
import runpy
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection

import pytest

from tests.support.software_gpu import STARTUP_DIRECTORY

PRELOADED_MODULES = ["torch", "torch._dynamo", "torch.onnx", "onnxscript", "pytest"]  # none initializes CUDA


def start_fork_server():
    """Start the server that imports `PRELOADED_MODULES` once, for all calls with the "forkserver" start method."""
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        multiprocessing.forkserver.ensure_running()


def call_in_process(start_method, function, *arguments):
    initializer = _apply_parent_state if start_method == "forkserver" else None
    with pytest.MonkeyPatch.context() as patch, Connection(os.dup(1)) as stdout, Connection(os.dup(2)) as stderr:
        patch.delenv("TRITON_INTERPRET", raising=False)
        context = multiprocessing.get_context(start_method)
        with ProcessPoolExecutor(1, context, initializer, (dict(os.environ), stdout, stderr)) as pool:
            return pool.submit(function, *arguments).result()


def _apply_parent_state(environment, stdout, stderr):
    """Configure a child of the fork server like an interpreter that the caller started."""
    os.dup2(stdout.fileno(), 1)
    os.dup2(stderr.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    if str(STARTUP_DIRECTORY) in environment.get("PYTHONPATH", ""):
        runpy.run_path(str(STARTUP_DIRECTORY / "sitecustomize.py"))
