"""The example model on the real Triton Inference Server, over HTTP on loopback."""

import contextlib
import http.client
import json
import socket
import subprocess
import time

import numpy as np

from runtime import Engine
from runtime.rig import Camera, Rig
from tests.support.fake_networks import render_textured_surface

STARTUP_TIMEOUT_SECONDS = 120


@contextlib.contextmanager
def start_server(script, venv, *arguments):
    """Yield a connection to the server, which listens once its model is loaded."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with subprocess.Popen([script, venv, str(port), *arguments], stdout=2) as server:
        try:
            deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
            while server.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
                yield connection
        finally:
            server.terminate()


def post_frame(connection, frame):
    tensor = {"name": "frame", "shape": frame.shape, "datatype": "UINT8", "data": frame.ravel().tolist()}
    connection.request("POST", "/v2/models/lftrt/infer", json.dumps({"inputs": [tensor]}))
    response = connection.getresponse()
    return response.status, json.load(response)


def test_server_matches_engine_and_survives_invalid_frame(examples_venv, tiny_bundle, pytestconfig, tmp_path):
    frame = (render_textured_surface(0, (9, 10), views=5)[..., None] * (250, 200, 150)).astype(np.uint8)
    rig = Rig(size=(9, 10), cameras=[[Camera(homography=np.eye(3), gain=(1, 1.2, 1), lens=None)] * 5] * 5)
    rig.write(tmp_path / "rig.json")
    script = pytestconfig.rootpath / "examples/triton_server/serve.sh"
    with start_server(script, examples_venv, tiny_bundle, tmp_path / "rig.json") as connection:
        status, body = post_frame(connection, frame[:3])
        assert status == 400 and "3x5" in body["error"]
        status, body = post_frame(connection, frame)
    assert status == 200
    (output,) = body["outputs"]
    with Engine(tiny_bundle, threads=1, rig=rig) as engine:
        assert np.abs(np.reshape(output["data"], output["shape"]) - engine(frame)).max() <= 1
