"""Real Ray clusters on loopback. Each runs in its own process, since Ray reads its settings on import."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from lftrt.cli.main import main
from lftrt.run import ray_executor
from lftrt.run.journal import Journal

NODE_RESOURCES = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 << 20}
# Installed in every Python process of a cluster. It blocks and records any connection to a non-loopback address.
NETWORK_AUDIT_HOOK = """
import pathlib, sys
def audit_event(event, arguments):
    address = {"socket.getaddrinfo": arguments, "socket.connect": arguments[-1:] and arguments[-1]}.get(event)
    if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1", "localhost"):
        pathlib.Path(__file__).with_name("blocked_address").write_text(str(address))
        raise OSError("not on loopback")
sys.addaudithook(audit_event)
"""
# Kills itself after its last frame, while the cluster is running. Ray supplies psutil.
KILLED_RUN_PROGRAM = """
import os, signal, sys
from lftrt.cli.main import main
from lftrt.run.ray_executor import RayExecutor
def kill_process(*arguments):
    import psutil
    print("descendants", *(child.pid for child in psutil.Process().children(recursive=True)), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
RayExecutor.__exit__ = kill_process
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def block_network_access(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(NETWORK_AUDIT_HOOK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    yield
    assert not (tmp_path / "blocked_address").exists(), (tmp_path / "blocked_address").read_text()


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.fixture
def sequence(tmp_path):
    (directory := tmp_path / "sequence").mkdir()
    for index, frame in enumerate(np.random.default_rng(0).integers(0, 255, (20, 2, 2, 8, 10, 3), np.uint8)):
        np.save(directory / f"frame{index:02}.npy", frame)
    return directory


def run_with_node_failures(command):
    """Run `command`, killing a worker at the third frame and permanently removing the second node at the tenth."""
    with ray_executor.use_loopback_environment():
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster(initialize_head=True, head_node_args=NODE_RESOURCES | {"include_dashboard": False})
        try:
            second_node = cluster.add_node(**NODE_RESOURCES)
            record_output, nodes, killed = Journal.record_output, set(), []

            def record_and_kill(journal, output, *arguments):
                if output.name == "frame02":
                    workers = list(ray._private.state.actors().values())
                    nodes.update(worker["Address"]["NodeID"] for worker in workers if worker["State"] == "ALIVE")
                    (head_worker,) = (
                        worker for worker in workers if worker["Address"]["NodeID"] != second_node.node_id
                    )
                    os.kill(head_worker["Pid"], signal.SIGKILL)
                    killed.append("worker")
                if output.name == "frame09":
                    cluster.remove_node(second_node, allow_graceful=False)
                    killed.append("node")
                record_output(journal, output, *arguments)

            Journal.record_output, ray_executor.FRAME_TIMEOUT_SECONDS = record_and_kill, 2.0
            return main([*command, "--ray", cluster.address]), len(nodes), killed, cluster.address
        finally:
            cluster.shutdown()


def test_two_nodes_match_local_run_despite_failures(tiny_lfamf_bundle, sequence, tmp_path, run_in_fresh_process):
    command = ["run", str(tiny_lfamf_bundle), str(sequence), "--only", "row", "--disparity", "-o"]
    assert main([*command, str(tmp_path / "local")]) == 0
    status, nodes, killed, address = run_in_fresh_process(run_with_node_failures, [*command, str(tmp_path / "ray")])
    assert (status, nodes, killed) == (0, 2, ["worker", "node"]) and address.startswith("127.0.0.1:")
    assert (
        read_files(tmp_path / "ray") == read_files(tmp_path / "local") and len(read_files(tmp_path / "ray")) == 20 * 8
    )


def wait_until_exited(process_ids):
    """The timeout is below the minute for which Ray's orphaned agents try to report that their parent died."""
    deadline = time.monotonic() + 45
    for process_id in process_ids:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            while "State:\tZ" not in (status := Path("/proc", process_id, "status").read_text()):
                assert time.monotonic() < deadline, status
                time.sleep(0.1)


def test_local_cluster_continues_after_invalid_input_and_ends_with_killed_run(
    tiny_lfamf_bundle, sequence, tmp_path, capfd
):
    np.save(bright := tmp_path / "bright.npy", np.full((2, 2, 8, 8), 255, np.uint8))
    np.save(dim := tmp_path / "dim.npy", np.load(sequence / "frame00.npy") // 2)
    command = ["run", str(tiny_lfamf_bundle), str(bright), str(dim), "--bits", "7", "--format", "npy", "-o"]
    assert main([*command, str(tmp_path / "local")]) == 1
    capfd.readouterr()
    arguments = [sys.executable, "-c", KILLED_RUN_PROGRAM, *command, tmp_path / "ray", "--ray"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        process_ids = next(line for line in process.stdout if line.startswith("descendants")).split()[1:]
    assert process.returncode == -signal.SIGKILL and len(process_ids) >= 5
    wait_until_exited(process_ids)
    messages = capfd.readouterr().err
    assert f"lftrt: {bright}: the frame's maximum is 255" in messages and "Traceback" not in messages
    assert read_files(tmp_path / "ray") == read_files(tmp_path / "local") and len(read_files(tmp_path / "ray")) == 1


def test_loopback_environment_is_restored(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    original = dict(os.environ)
    with pytest.raises(KeyboardInterrupt), ray_executor.use_loopback_environment():
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        assert (Path.home() / "ray_bootstrap_config.yaml").read_text() == "{}"
        raise KeyboardInterrupt
    assert dict(os.environ) == original
