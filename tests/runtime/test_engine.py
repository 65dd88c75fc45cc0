import json
import shutil

import numpy as np
import pytest
import torch
from skimage.color import rgb2ycbcr, ycbcr2rgb
from torch.nn import functional as F

from export.models import find_model
from runtime import BackendError, BundleError, Engine, InputError


@pytest.fixture(scope="module")
def engine(tiny_bundle):
    with Engine(tiny_bundle, threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def network(tiny_bundle):
    return find_model("l2fmamba_x2").load(tiny_bundle / "weights.safetensors")[0]


def make_frame(*shape, seed=0):
    return np.random.default_rng(seed).random((5, 5, *shape), np.float32)


def test_single_tile_matches_network_output(engine, network):
    frame = make_frame(8, 8)
    np.testing.assert_allclose(engine(frame), network.run({"luma": frame[None]})["luma_out"][0].clip(0, 1), atol=1e-5)


def test_rgb_uses_network_luma_and_bicubic_chroma(engine, network):
    frame = make_frame(8, 8, 3)
    ycbcr = (rgb2ycbcr(frame) / 255).astype(np.float32)
    expected = F.interpolate(torch.tensor(ycbcr).flatten(0, 1).movedim(-1, 1), scale_factor=2, mode="bicubic")
    expected = expected.movedim(1, -1).unflatten(0, (5, 5)).numpy()
    expected[..., 0] = network.run({"luma": ycbcr[None, ..., 0]})["luma_out"][0]
    np.testing.assert_allclose(engine(frame), ycbcr2rgb(expected * 255).clip(0, 1), atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1), (3, 20, 3), (17, 9), (15, 18, 3)])
@pytest.mark.parametrize(("dtype", "full_scale"), [("uint8", 255), ("uint16", 65535), (">u2", 65535), ("float64", 1)])
def test_any_dtype_matches_rounded_float_result(engine, shape, dtype, full_scale):
    frame = (make_frame(*shape) * full_scale).astype(dtype)
    result = engine(frame)
    assert result.dtype.name == frame.dtype.name and result.shape == (5, 5, 2 * shape[0], 2 * shape[1], *shape[2:])
    expected = engine(frame.astype(np.float32) / full_scale) * full_scale
    assert np.abs(result - expected).max() <= (0.51 if full_scale > 1 else 1e-6)


def test_strided_frame_matches_contiguous_without_aliasing(engine):
    frame = make_frame(12, 20, 3)[::-1, :, :, ::2, ::-1]
    frame_copy = frame.copy()
    result = engine(frame)
    result_copy = result.copy()
    engine(make_frame(12, 10, 3, seed=1))
    assert (
        np.array_equal(result, result_copy)
        and np.array_equal(frame, frame_copy)
        and np.array_equal(engine(frame_copy), result_copy)
    )


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (np.zeros((5, 5, 8), np.uint8), r"\(U, V, H, W\)"),
        (np.zeros((5, 5, 3, 8, 8), np.uint8), r"\(U, V, H, W, 3\)"),
        (np.zeros((5, 5, 0, 8), np.uint8), "has shape"),
        (np.zeros((7, 4, 8, 8), np.uint8), "7x4 views.*takes 5x5 or more"),
        (np.zeros((5, 5, 8, 8), np.int64), "dtype int64"),
        (np.full((5, 5, 8, 8), np.nan), "NaN"),
        (make_frame(8, 8) * 255, r"\[0, 1\]"),
        (np.broadcast_to(np.uint8(0), (5, 5, 50_000, 50_000)), "over the limit"),
    ],
)
def test_invalid_frame_raises_and_engine_stays_usable(engine, frame, message):
    with pytest.raises(InputError, match=message):
        engine(frame)
    assert engine(make_frame(4, 4)).shape == (5, 5, 8, 8)


def test_overflow_raises_backend_error(engine, monkeypatch):
    monkeypatch.setattr(engine.runner, "execute", lambda: engine.runner.outputs["luma_out"].fill(np.inf))
    with pytest.raises(BackendError, match="overflowed"):
        engine(make_frame(8, 8))


def test_closed_engine_raises(tiny_bundle):
    with Engine(tiny_bundle) as engine:
        pass
    engine.close()
    with pytest.raises(BackendError, match="closed"):
        engine(make_frame(8, 8))


def edit_manifest(bundle, edit):
    fields = json.loads((bundle / "manifest.json").read_text())
    edit(fields)
    (bundle / "manifest.json").write_text(json.dumps(fields))


ORIN = {"name": "Orin", "capability": 87, "multiprocessors": 16}


@pytest.mark.parametrize(
    ("modify_bundle", "message"),
    [
        (lambda bundle: (bundle / "manifest.json").unlink(), "lftrt rebuild"),
        (lambda bundle: shutil.rmtree(bundle), "not a bundle"),
        (lambda bundle: (bundle / "manifest.json").write_text("{"), "manifest.json is corrupt"),
        (lambda bundle: (bundle / "model.onnx").write_bytes(b"x"), "missing or corrupt.*lftrt rebuild '.*my bundle'"),
        (lambda bundle: edit_manifest(bundle, lambda fields: fields.update(format=99)), "upgrade lftrt"),
        (
            lambda bundle: edit_manifest(bundle, lambda fields: fields["recipe"].update(backend="tensorrt", gpu=ORIN)),
            r"built for Orin \(sm_87.*this machine has.*lftrt rebuild",
        ),
        (
            lambda bundle: edit_manifest(
                bundle,
                lambda fields: fields["recipe"].update(backend="torch", library="torch", versions={"torch": "2.0"}),
            ),
            r"built for torch 2\.0, and this machine has 2\.1.*lftrt rebuild",
        ),
    ],
)
def test_corrupt_or_incompatible_bundle_raises(tiny_bundle, tmp_path, modify_bundle, message):
    modify_bundle(shutil.copytree(tiny_bundle, tmp_path / "my bundle"))
    with pytest.raises(BundleError, match=message):
        Engine(tmp_path / "my bundle")


def test_out_array_is_filled_and_validated(engine):
    frame, out = make_frame(6, 7, 3), np.empty((5, 5, 12, 14, 3), np.float32)
    assert engine(frame, out=out) is out and np.array_equal(out, engine(frame))
    with pytest.raises(InputError, match=r"`out` is float64.*expected float32"):
        engine(frame, out=out.astype(float))
    with pytest.raises(InputError, match=r"`out` is list.*writable NumPy array"):
        engine(frame, out=[])
