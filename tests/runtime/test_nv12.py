"""NV12 in and out, compared with FFmpeg's converter."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from runtime import Engine, InputError, read_lightfield
from tests.support.fake_networks import create_sweeping_engine, create_upsampling_engine, render_textured_surface
from tests.support.rigs import capture_raw_views, create_random_rig

av = pytest.importorskip("av")

BT709 = {"channels": "nv12", "color_matrix": "bt709", "color_range": "limited"}
FORMATS = [("bt709", "limited", "left"), ("bt601", "full", "center"), ("bt2020", "limited", "topleft")]


def create_options(color_matrix, color_range, chroma_location):
    return {**BT709, "color_matrix": color_matrix, "color_range": color_range, "chroma_location": chroma_location}


def run_scale_filter(views, source_format, arguments):
    """Return the NV12 output of FFmpeg's scale filter for each of `views`."""
    frames = [av.VideoFrame.from_ndarray(view.copy(), source_format) for row in views for view in row]
    graph = av.filter.Graph()
    source = graph.add_buffer(width=frames[0].width, height=frames[0].height, format=source_format, time_base=1)
    scale = graph.add("scale", f"{arguments}:flags=bicubic+accurate_rnd+full_chroma_inp:param0=0:param1=0.75")
    graph.link_nodes(source, scale, graph.add("format", "nv12"), graph.add("buffersink")).configure()
    converted = np.array([graph.push(frame) or graph.pull().to_ndarray() for frame in frames])
    return converted.reshape(*views.shape[:2], *converted.shape[1:])


def convert_to_nv12(views, color_matrix="bt709", color_range="limited", chroma_location="left"):
    arguments = f"out_color_matrix={color_matrix}:out_range={color_range}:out_chroma_loc={chroma_location}"
    return run_scale_filter(views, "rgb24", arguments)


def render_scene(disparity, size, views):
    planes = [render_textured_surface(disparity, size, views, seed) for seed in range(3)]
    return np.rint(np.stack(planes, -1) * 255).astype(np.uint8)


def compute_errors(actual, expected, border):
    """Return the absolute errors of the luma and chroma planes, without `border` pixels."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    luma, chroma = np.split(np.abs(actual.astype(int) - expected), [actual.shape[-2] // 3 * 2], -2)
    return luma[..., border:-border, border:-border], chroma[..., border // 2 : -border // 2, border:-border]


@pytest.mark.parametrize(("scale", "location"), [(2, "left"), (3, "center"), (4, "topleft")])
def test_spatial_chroma_matches_ffmpeg(scale, location):
    frame = np.random.default_rng(0).integers(30, 226, (1, 1, 36, 32), np.uint8)
    result = create_upsampling_engine(scale=scale, views=1, **BT709, chroma_location=location)(frame)
    expected = run_scale_filter(
        frame, "nv12", f"iw*{scale}:ih*{scale}:in_chroma_loc={location}:out_chroma_loc={location}"
    )
    assert np.array_equal(result[..., : 24 * scale, :], frame[..., :24, :].repeat(scale, 2).repeat(scale, 3))
    assert compute_errors(result, expected, 4 * scale)[1].max() <= 1


@pytest.mark.parametrize("color_range", ["limited", "full"])
def test_network_gets_same_luma_as_from_rgb(color_range):
    scene = render_scene(0, (8, 8), 1)
    engines = [create_upsampling_engine(views=1, **x) for x in ({}, create_options("bt601", color_range, "left"))]
    engines[0](scene), engines[1](convert_to_nv12(scene, "bt601", color_range))
    np.testing.assert_allclose(*(engine.runner.inputs["luma"] for engine in engines), atol=1 / 255)


@pytest.mark.parametrize("level", [0, 18, 50])
def test_dim_frame_keeps_its_levels(level):
    frame = np.random.default_rng(0).integers(0, level + 1, (1, 1, 12, 8), np.uint8)
    frame[:, :, 8:] += 110
    engine = create_upsampling_engine(scale=1, views=1, **BT709)
    assert np.array_equal(engine(frame), frame)
    assert level < 50 or engine.runner.inputs["luma"].max() > 0.5


@pytest.mark.parametrize("names", FORMATS)
def test_angular_chroma_moves_with_luma(names):
    expected = convert_to_nv12(render_scene(1, (24, 24), 5), *names)
    result = create_sweeping_engine(2, 5, disparity=1, **create_options(*names))(expected[::4, ::4])
    luma_errors, chroma_errors = compute_errors(result, expected, 6)
    assert luma_errors.max() == 0 and chroma_errors.mean() < 0.8
    assert np.array_equal(result[::4, ::4], expected[::4, ::4])


@pytest.mark.parametrize("names", FORMATS)
def test_rig_gain_follows_color_matrix(names):
    scene, rig = render_scene(0, (48, 48), 2), create_random_rig((2, 2), (48, 48), max_gain=1.8)
    scene = np.uint8(gaussian_filter(np.float32(scene), (0, 0, 2, 2, 0)))
    engine = create_upsampling_engine((48, 48), scale=1, views=2, rig=rig, **create_options(*names))
    result = engine(convert_to_nv12(capture_raw_views(scene, rig), *names))
    assert max(errors.mean() for errors in compute_errors(result, convert_to_nv12(scene, *names), 8)) < 0.6


def test_strided_views_and_out_match_plain_call():
    frame = np.random.default_rng(0).integers(0, 256, (2, 2, 12, 16), np.uint8)[..., :10]
    engine, out = create_upsampling_engine(views=2, **BT709), np.zeros((1, 24, 64), np.uint8)
    engine([view for row in frame for view in row], out=out[..., :20], views=[(1, 0)])
    assert np.array_equal(out[0, :, :20], engine(frame.copy())[1, 0]) and not out[..., 20:].any()


@pytest.mark.parametrize(
    ("options", "frame", "message"),
    [
        ({"channels": "nv12"}, None, "needs color_matrix= one of 'bt601'"),
        (BT709 | {"color_range": "tv"}, None, "needs color_range= one of 'limited', 'full', got 'tv'"),
        (BT709 | {"channels": "rgb"}, None, "describe NV12"),
        (BT709 | {"bits": 10}, None, "does not apply"),
        (BT709, np.zeros((5, 5, 8, 8), np.uint8), r"expected NV12, \(U, V, H \* 3 / 2, W\)"),
        (BT709, np.zeros((5, 5, 12, 7), np.uint8), "even H and W"),
        (BT709, np.zeros((5, 5, 12, 8, 3), np.uint8), "expected NV12"),
        (BT709, np.zeros((5, 5, 12, 8), np.uint16), "NV12 is uint8"),
    ],
)
def test_invalid_option_or_frame_raises(options, frame, message):
    with pytest.raises(InputError, match=message):
        create_upsampling_engine(**options)(frame)


@pytest.mark.parametrize("weights", [(1, 1, 1), (1, 0.6, 0.2), (0, 0, 0)])
@pytest.mark.parametrize("is_gray", [False, True])
def test_undeclared_nv12_raises(weights, is_gray):
    scene = render_scene(0, (48, 64), 1)
    frame = convert_to_nv12(np.uint8((scene[..., :1] if is_gray else scene) * weights))
    engine = create_upsampling_engine((72, 64), views=1)
    with pytest.raises(InputError, match="chroma of 48x64 NV12; pass channels='nv12'"):
        engine(frame)
    assert engine(frame[..., None]).shape == (1, 1, 144, 128, 1)
    assert engine(scene[..., 0]).shape == (1, 1, 96, 128)


@pytest.mark.scenes
def test_real_scene_is_told_from_its_nv12(scenes):
    view, engine = read_lightfield(scenes / "kalantari_corners")[:1, :1], create_upsampling_engine((96, 96), views=1)
    for top, left in np.ndindex(3, 5):
        crop = view[:, :, 96 * top : 96 * top + 96, 96 * left : 96 * left + 96]
        engine(crop[..., 1])
        with pytest.raises(InputError, match="NV12"):
            engine(convert_to_nv12(crop))


@pytest.mark.parametrize("has_rig", [False, True])
@pytest.mark.parametrize("model", ["l2fmamba", "lfamf"])
def test_gpu_matches_host(software_gpu, make_gpu_bundle, tiny_bundle, tiny_lfamf_bundle, model, has_rig):
    import cupy

    bundle, views = (tiny_bundle, 5) if model == "l2fmamba" else (tiny_lfamf_bundle, 2)
    frame = convert_to_nv12(render_scene(0, (6, 8), views))
    options = BT709 | {
        "check_view_order": False,
        "rig": create_random_rig((views, views), (6, 8), 3, 20) if has_rig else None,
    }
    expected = Engine(bundle, **options)(frame)
    out = cupy.zeros((*expected.shape[:3], 32), np.uint8)[..., : expected.shape[3]]
    Engine(make_gpu_bundle(bundle), **options)(cupy.asarray(frame), out=out)
    assert np.abs(out.get().astype(int) - expected).max() <= 1 + has_rig
