"""Distributes frames over a Ray cluster, with one engine per GPU, or per CPU for a CPU bundle.

Ray schedules the workers, restarts one that dies, and retries its tasks. Bundles, frames and results all pass through
Ray, so the nodes need no shared file system.
"""

import contextlib
import logging
import os
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from runtime.environment import import_optional
from runtime.errors import BackendError, InputError, LftrtError
from runtime.io.writer import Encoding

from ..inputs import list_bundle_files
from .config import FrameTask, RunConfig
from .executors import EncodedResult, EnginePipeline, FrameResult, ResultGetter

log = logging.getLogger("lftrt")

LOCAL_ADDRESS = "local"
MAX_RETRIES = 5  # per worker and per frame; finite, since one frame may crash every worker
FRAME_TIMEOUT_SECONDS = 30.0  # after which a frame is also sent to an idle worker
# Runs a local cluster until its standard input closes, which also happens if lftrt is killed. A cluster that lftrt's
# own process had started would then be killed without a shutdown, and leave its agents running.
CLUSTER_PROGRAM = """
import contextlib, logging, sys, ray
with contextlib.redirect_stdout(sys.stderr):
    context = ray.init(
        "local", num_cpus=int(sys.argv[1]), include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR
    )
with context, contextlib.suppress(BrokenPipeError):
    print(context.address_info["gcs_address"], flush=True)
    sys.stdin.read()
"""


class Worker:
    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._pipeline: EnginePipeline | None = None

    def run_task(self, task: FrameTask, encoding: Encoding | None, bundles: list[Any]) -> FrameResult | EncodedResult:
        """Run `task`. `bundles` are references into Ray's object store, which only the first call fetches."""
        # Ray propagates an exception in a method to the caller, but treats one in `__init__` as a crash.
        self._pipeline = self._pipeline or self._open_pipeline(import_optional("ray").get(bundles))
        result = self._pipeline.run_task(task)
        return EncodedResult.from_result(result, encoding) if encoding else result

    def _open_pipeline(self, bundles: list[dict[str, bytes]]) -> EnginePipeline:
        with tempfile.TemporaryDirectory(prefix="lftrt-") as root:
            directories = [Path(root, str(index)) for index in range(len(bundles))]
            for directory, files in zip(directories, bundles, strict=True):
                for name, content in files.items():
                    (directory / name).parent.mkdir(parents=True, exist_ok=True)
                    (directory / name).write_bytes(content)
            return EnginePipeline(replace(self._config, bundles=directories))


class RayExecutor(contextlib.ExitStack):
    def __init__(self, config: RunConfig, address: str) -> None:
        super().__init__()
        if config.engine_options.device:
            raise InputError("--ray assigns each engine its GPU; omit --device")
        with contextlib.ExitStack() as cleanup:
            self._ray = cleanup.enter_context(_connect_ray(address))
            self._bundles = [self._ray.put(_read_bundle_files(bundle)) for bundle in config.bundles]
            self._pending_tasks: dict[Any, list[Any]] = {worker: [] for worker in self._start_workers(config)}
            self.push(cleanup.pop_all())
        self._lock = threading.Lock()  # for `_pending_tasks`: the prefetch thread submits while the main one retries
        self.worker_count = len(self._pending_tasks)

    def submit_task(self, task: FrameTask, encoding: Encoding | None, show_progress: bool = False) -> ResultGetter:
        attempts = [self._dispatch_task(task, encoding)]

        def get_result(retry_count: int = 0) -> FrameResult | EncodedResult:
            # Ray waits indefinitely for a lost node, so on a timeout the task is duplicated on an idle worker.
            while not (ready := self._ray.wait(attempts, timeout=FRAME_TIMEOUT_SECONDS)[0]):
                if len(attempts) <= MAX_RETRIES and self._has_idle_worker():
                    attempts.append(self._dispatch_task(task, encoding))
            try:
                return self._ray.get(ready[0])
            except LftrtError as error:
                raise error.cause from None  # type: ignore[attr-defined]  # omits the worker's traceback
            except self._ray.exceptions.RayError as error:
                # Ray may use up its own retries before it notices that the worker's node is lost.
                if not isinstance(error, self._ray.exceptions.ActorUnavailableError) or retry_count == MAX_RETRIES:
                    raise BackendError(f"{task.label}: a Ray worker failed:\n{error}") from error
            attempts[attempts.index(ready[0])] = self._dispatch_task(task, encoding)
            return get_result(retry_count + 1)

        return get_result

    def _start_workers(self, config: RunConfig) -> list[Any]:
        if any(manifest.recipe.gpu for manifest in config.manifests):
            resource, per_worker = "GPU", 1
            requirements = {"num_gpus": 1, "num_cpus": 0}
        else:
            resource, per_worker = "CPU", config.engine_options.threads or 1
            requirements = {"num_cpus": per_worker}
            config = replace(config, engine_options=replace(config.engine_options, threads=per_worker))
        available = int(self._ray.cluster_resources().get(resource, 0))
        if not (worker_count := available // per_worker):
            raise BackendError(
                f"a worker needs {per_worker} {resource}, but the Ray cluster has {available}; add a node"
            )
        log.info("Ray workers: %d, with %d %s each", worker_count, per_worker, resource)

        actor_class = self._ray.remote(max_restarts=MAX_RETRIES, max_task_retries=MAX_RETRIES, **requirements)(Worker)
        return [actor_class.remote(config) for _ in range(worker_count)]

    def _dispatch_task(self, task: FrameTask, encoding: Encoding | None) -> Any:
        """Send `task` to the worker with the fewest pending tasks, and return its object reference."""
        with self._lock:
            self._drop_finished_tasks()
            worker, references = min(self._pending_tasks.items(), key=lambda item: len(item[1]))
            references.append(worker.run_task.remote(task, encoding, self._bundles))
            return references[-1]

    def _has_idle_worker(self) -> bool:
        with self._lock:
            self._drop_finished_tasks()
            return not all(self._pending_tasks.values())

    def _drop_finished_tasks(self) -> None:
        for references in filter(None, self._pending_tasks.values()):
            references[:] = self._ray.wait(references, num_returns=len(references), timeout=0, fetch_local=False)[1]


def _read_bundle_files(bundle: Path) -> dict[str, bytes]:
    return {str(path.relative_to(bundle)): path.read_bytes() for path in list_bundle_files(bundle) if path.is_file()}


@contextlib.contextmanager
def _connect_ray(address: str) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        if address == LOCAL_ADDRESS:
            stack.enter_context(use_loopback_environment())
        ray = import_optional("ray")
        if address == LOCAL_ADDRESS:
            address = stack.enter_context(_start_local_cluster())
        try:
            ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise BackendError(f"cannot connect to Ray at '{address}' ({error}); check it with `ray status`") from error
        stack.callback(ray.shutdown)
        yield ray


@contextlib.contextmanager
def _start_local_cluster() -> Iterator[str]:
    """Yield the address of a new cluster on this machine."""
    command = [sys.executable, "-c", CLUSTER_PROGRAM, str(len(os.sched_getaffinity(0)))]
    # The root as its working directory keeps a user's ray.py out of its path. A new session keeps Ctrl-C from it.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd="/", start_new_session=True
    ) as process:
        assert process.stdout is not None
        if not (address := process.stdout.readline().strip()):
            raise BackendError("the local Ray cluster did not start; see Ray's error above, or omit --ray")
        yield address


@contextlib.contextmanager
def use_loopback_environment() -> Iterator[None]:
    """Set the variables that restrict Ray to loopback, with no outbound connections. Ray reads them on first import.

    Even with usage statistics disabled, Ray queries the cloud providers' metadata addresses unless the home directory
    has a cluster configuration. So `HOME` is set to a temporary directory with an empty one.
    """
    with tempfile.TemporaryDirectory(prefix="lftrt-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any OS, this binds Ray to 127.0.0.1
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # otherwise Ray may report that statistics are disabled
            # Workers still need these directories of the real home.
            "PYTHONUSERBASE": site.getuserbase(),
            "CUPY_CACHE_DIR": os.environ.get("CUPY_CACHE_DIR", str(Path.home() / ".cupy" / "kernel_cache")),
            "HOME": home,
        }
        original = os.environ.copy()
        try:
            os.environ.update(variables)
            yield
        finally:
            os.environ.clear()
            os.environ.update(original)
