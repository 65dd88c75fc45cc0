import csv
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from export.evaluation_protocol import EvaluationProtocol, get_protocol
from export.models import find_model
from export.scenes import SceneRenderer
from lftrt.cli.main import main
from lftrt.evaluation import cost
from lftrt.evaluation.metrics import compute_metrics, run_with_paper_tiling
from runtime import Engine, write_lightfield
from runtime.geometry import Geometry
from runtime.gpu import find_gpu
from runtime.image import downsample_bicubic
from runtime.manifest import Manifest


def run_evaluate(capsys, *arguments):
    status = main(["evaluate", *map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)


def write_benchmark_file(path, ground_truth):
    """Write `ground_truth` and its 2x downsampling to `path` as transposed mosaics, in BasicLFSR's format."""
    with h5py.File(path, "w") as file:
        for name, views in (("Lr_SAI_y", downsample_bicubic(ground_truth, 2)), ("Hr_SAI_y", ground_truth)):
            file[name] = np.block(list(map(list, views))).T


@pytest.fixture(autouse=True)
def _time_one_run(monkeypatch):
    monkeypatch.setattr(cost, "LATENCY_SECONDS", 0)


@pytest.fixture(scope="module")
def scene():
    return SceneRenderer(0).render(7, 58, 59, max_disparity=1)


def test_l2fmamba_metrics_match_skimage(tiny_bundle, scene, tmp_path, capsys):
    ground_truth = (rgb2ycbcr(scene[1:6, 1:6, :56, :56])[..., 0] / 255).astype(np.float32)
    write_lightfield(tmp_path / "scene.npy", scene)
    write_benchmark_file(tmp_path / "scene.h5", ground_truth)
    pairs = list(
        zip(
            ground_truth.reshape(25, 56, 56),
            Engine(tiny_bundle)(downsample_bicubic(ground_truth, 2)).reshape(25, 56, 56),
            strict=True,
        )
    )
    psnr = np.mean([peak_signal_noise_ratio(*pair, data_range=1) for pair in pairs])
    ssim = np.mean([structural_similarity(*pair, data_range=2, gaussian_weights=True) for pair in pairs])

    status, report = run_evaluate(capsys, tiny_bundle, tmp_path)
    assert len(report["scenes"]) == 2
    for metrics in report["scenes"].values():
        assert (metrics["psnr"], metrics["ssim"]) == pytest.approx((psnr, ssim), abs=1e-4)
    assert status == 1 and report["baseline_psnr"] > psnr, "untrained weights must be worse than bicubic"
    assert run_evaluate(capsys, tiny_bundle, tmp_path / "scene.h5", "--min-psnr", "5")[0] == 0


def test_benchmark_tree_reports_dataset_means(tiny_bundle, scene, tmp_path, capsys):
    for name, top in (("EPFL/a", 0), ("EPFL/b", 16), ("EPFL/c", 32), ("HCI_new/a", 8)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_benchmark_file(tmp_path / f"{name}.h5", scene[:5, :5, top : top + 16, :16, 1])
    _, report = run_evaluate(capsys, tiny_bundle, tmp_path)
    *epfl, hci = (metrics["psnr"] for metrics in report["scenes"].values())
    means = {name: metrics["psnr"] for name, metrics in report["data_sets"].items()}
    assert means == pytest.approx({"EPFL": sum(epfl) / 3, "HCI_new": hci})
    assert report["mean_of_data_sets"]["psnr"] == pytest.approx((sum(epfl) / 3 + hci) / 2)
    main(["evaluate", str(tiny_bundle), str(tmp_path)])
    assert f"mean of the 2 data sets {(sum(epfl) / 3 + hci) / 2:.3f}" in " ".join(capsys.readouterr().out.split())


def test_html_report_never_overwrites_input_mosaics(tiny_bundle, scene, tmp_path, capsys):
    for index, (top, left) in enumerate([(0, 0), (0, 30), (30, 0), (30, 30)]):
        views = (scene[:5, :5, top : top + 24, left : left + 24] * 255).astype(np.uint8)
        Image.fromarray(np.vstack([np.hstack(row) for row in views])).save(tmp_path / f"scene{index:02}.png")
    for _ in range(2):  # the second report replaces the first
        assert len(run_evaluate(capsys, tiny_bundle, tmp_path, "--html", tmp_path / "report.html")[1]["scenes"]) == 4

    first_file, *other_files = sorted(map(str, tmp_path.glob("*.png")))
    for command in ("evaluate", "parity"):
        assert main([command, "--html", first_file, str(tiny_bundle), *other_files]) == 1
        assert main([command, str(tiny_bundle), str(tmp_path), "--html", first_file, "--overwrite"]) == 1
    assert Image.open(first_file).size == (120, 120)


def test_raw_sensor_values_match_full_range_metrics(tiny_bundle, scene, tmp_path, capsys):
    raw = np.rint(scene[:5, :5, :24, :24] / scene.max() * 1023)
    np.save(tmp_path / "raw.npy", raw.astype(np.uint16))
    np.save(tmp_path / "full.npy", raw / 1023)
    full_range_metrics, raw_metrics = run_evaluate(capsys, tiny_bundle, tmp_path)[1]["scenes"].values()
    assert raw_metrics == pytest.approx(full_range_metrics, abs=0.01)


def test_lfamf_metrics_and_escaped_html_report(tiny_lfamf_bundle, scene, tmp_path, capsys):
    write_lightfield(path := tmp_path / "<b>scene.npy", scene)
    ground_truth = rgb2ycbcr(scene)[..., 0] / 255
    top, bottom = (np.linspace(ground_truth[row, 0], ground_truth[row, 6], 7) for row in (0, 6))
    errors = np.square(np.linspace(top, bottom, 7) - ground_truth)
    _, report = run_evaluate(
        capsys, tiny_lfamf_bundle, path, "--html", tmp_path / "report.html", "--no-disparity-check"
    )
    for name, region_errors in (("baseline_psnr", errors[..., 22:-22, 22:-22]), ("baseline_whole_frame_psnr", errors)):
        novel_view_errors = np.delete(region_errors.mean((2, 3)), [0, 6, 42, 48])
        assert report[name] == pytest.approx(np.mean(-10 * np.log10(novel_view_errors)), abs=1e-3)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;scene.npy" in page and "<b>" not in page and page.count("<td>given</td>") == 4
    assert page.count("src='data:image/png") == page.count("src=") > 9


def test_scene_with_only_corners_is_rejected(tiny_lfamf_bundle, scene, tmp_path, capsys):
    write_lightfield(tmp_path / "corners", scene[::6, ::6])
    assert main(["evaluate", str(tiny_lfamf_bundle), str(tmp_path / "corners")]) == 1
    assert "corners cannot be evaluated: the light field has 2x2 views" in capsys.readouterr().err


@pytest.mark.parametrize("size", [(3, 5), (8, 8), (13, 22)])
def test_paper_tiling_keeps_tile_centers(size):
    class NanBorderRunner(SimpleNamespace):
        def __call__(self, inputs):
            self.tile_count += 3
            output = np.full((3, 1, 1, 16, 16), np.nan)
            output[..., 4:12, 4:12] = inputs["luma"].repeat(2, -1).repeat(2, -2)[..., 4:12, 4:12]
            return {"luma_out": output}

    runner = NanBorderRunner(
        tile_count=0, inputs={"luma": np.zeros((3, 1, 1, 8, 8))}, outputs={"luma_out": np.zeros((3, 1, 1, 16, 16))}
    )
    frame = np.random.default_rng(0).random((1, 1, *size), np.float32)
    assert np.array_equal(
        run_with_paper_tiling(runner, frame, EvaluationProtocol(tile=8)), frame.repeat(2, -1).repeat(2, -2)
    )
    assert runner.tile_count - np.prod(np.ceil(np.divide(size, 4))) in (0, 1, 2)


def test_parity_report_with_layers(tiny_bundle, tmp_path, capsys):
    assert main(["parity", str(tiny_bundle), "--layers", "--html", str(tmp_path / "report.html")]) == 0
    table, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    assert "layers.2" in table and "diverge" not in table and "layers.2" in page and "PyTorch FP32" in page


@pytest.mark.parametrize(
    ("task", "border", "covariance_factor", "view_count"),
    [(Geometry(5, 5, 4), 0, 121 / 120, 25), (Geometry(2, 7, 1), 22, 1, 45), (Geometry(3, 5, 1), 22, 1, 16)],
)
def test_ssim_has_the_papers_data_range(scene, task, border, covariance_factor, view_count):
    """Wang et al.'s formula with a range of 2, as BasicLFSR and LFAMF's authors compute it."""
    x = scene[: task.views_out, : task.views_out, ..., 1].astype(float)
    y = x + np.random.default_rng(0).normal(0, 0.05, x.shape)
    metrics = compute_metrics(y, x, task, get_protocol(task))
    is_scored = ~np.isnan(metrics.view_psnrs)
    mean_x, mean_y, xx, yy, xy = (
        gaussian_filter(values[is_scored], (0, 1.5, 1.5), truncate=3.5) for values in (x, y, x * x, y * y, x * y)
    )
    variances, covariance = np.multiply(covariance_factor, [xx - mean_x**2 + yy - mean_y**2, xy - mean_x * mean_y])
    c1, c2 = (0.01 * 2) ** 2, (0.03 * 2) ** 2
    ssim = (2 * mean_x * mean_y + c1) * (2 * covariance + c2) / ((mean_x**2 + mean_y**2 + c1) * (variances + c2))
    interior = slice(border + 5, -border - 5)
    assert is_scored.sum() == view_count and metrics.ssim == pytest.approx(ssim[:, interior, interior].mean(), abs=1e-9)


def test_bundles_are_compared_within_their_task(tiny_bundle, tiny_lfamf_bundle, scene, tmp_path, capsys):
    (dataset := tmp_path / "set").mkdir()
    (dataset / "manifest.json").write_text('{"scenes": ["a"]}')
    write_lightfield(dataset / "a.npy", scene)
    (tmp_path / "=copy_1").symlink_to(tiny_bundle)
    bundles = [tiny_bundle, tiny_lfamf_bundle, tmp_path / "=copy_1"]  # the first two directories have one name
    outputs = [f"--{kind}={tmp_path}/table.{kind}" for kind in ("csv", "latex", "html")]
    status, report = run_evaluate(capsys, *bundles, dataset, *outputs, "--min-psnr", "1", "--no-disparity-check")

    spatial, angular, copy = report["bundles"]
    assert status == 0 and report["passed"] and spatial["psnr"] == copy["psnr"] != angular["psnr"]
    weights = safetensors.numpy.load_file(tiny_bundle / "weights.safetensors")
    assert spatial["parameters"] == sum(tensor.size for tensor in weights.values())
    assert spatial["backend"].startswith("onnxruntime 1.") and spatial["device"].startswith("the CPU")
    records = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [(record["name"], record["task"]) for record in records] == [
        *((name, "2x on 5x5 views") for name in ("bicubic", str(tiny_bundle), "'=copy_1")),
        *((name, "2x2 to 7x7 views") for name in ("bilinear blend", str(tiny_lfamf_bundle))),
    ]
    for record, result in zip((records[1], records[2], records[4]), (spatial, copy, angular), strict=True):
        for column in ("set psnr", "set ssim", "parameters", "flops", "latency_ms"):
            assert float(record[column]) == result[column.removeprefix("set ")] > 0
    _, spatial_table, angular_table = (tmp_path / "table.latex").read_text().split(r"\begin{table}")
    assert r"=copy\_1" in spatial_table and "copy" not in angular_table and "2x2x128x128" in angular_table
    assert (tmp_path / "table.html").read_text().count("PSNR of each view") == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["copy"], "every argument is a bundle"),
        (["corrupt", "a.npy"], "corrupt/manifest.json is corrupt"),
        (["a.npy", "--paper-tiling"], "needs a bundle built with --tile 32, got 8x8"),
        (["a.npy", "--latex", "paper.tex"], "paper.tex exists"),
        (["a.npy", "--csv", "out", "--latex", "./out"], "must name different files"),
        (["copy", "a.npy", "--csv", "copy/weights.safetensors", "--overwrite"], "would overwrite an input"),
    ],
)
def test_invalid_comparison_fails_before_inference(tiny_bundle, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_bundle, "copy")
    os.truncate(shutil.copytree(tiny_bundle, Path("corrupt")) / "manifest.json", 200)
    Path("a.npy").touch()  # unreadable, so inference would fail with another message
    Path("paper.tex").touch()
    assert main(["evaluate", str(tiny_bundle), *arguments]) == 1
    assert message in capsys.readouterr().err


def test_stored_counts_need_no_network(tiny_bundle, scene, tmp_path, capsys):
    """A bundle of a user's network has its counts for one tile, here 8x8, which is 1/16 of the protocol's."""
    bundle = shutil.copytree(tiny_bundle, tmp_path / "bundle", ignore=shutil.ignore_patterns("*.safetensors"))
    manifest = Manifest.read(bundle)
    recipe = replace(manifest.recipe, model="EPIT")
    replace(manifest, recipe=recipe, parameter_count=7, flop_count=1000).write(bundle)
    np.save(tmp_path / "scene.npy", scene[:5, :5, :16, :16])
    _, report = run_evaluate(capsys, bundle, tmp_path / "scene.npy")
    assert (report["parameters"], report["flops"], report["input_size"]) == (7, 16_000, [32, 32])


@pytest.mark.gpu
def test_latency_names_the_gpu(make_gpu_bundle, tiny_bundle, scene, tmp_path, capsys):
    np.save(tmp_path / "scene.npy", scene[:5, :5, :16, :16])
    _, report = run_evaluate(capsys, make_gpu_bundle(tiny_bundle), tmp_path / "scene.npy")
    assert report["device"] == find_gpu().name and report["backend"].startswith("tensorrt ")
    assert report["parameters"] is None and report["flops"] is None, "this bundle has only its plan and manifest"


def test_released_bundle_has_cost(scene, tmp_path, capsys):
    bundle = Path(__file__).parents[2] / "released/format_1"
    np.save(tmp_path / "scene.npy", scene)
    _, report = run_evaluate(capsys, bundle, tmp_path / "scene.npy", "--no-disparity-check")
    weights = safetensors.numpy.load_file(bundle / "weights.safetensors")
    assert report["parameters"] == sum(tensor.size for tensor in weights.values()) and report["flops"] > 0


@pytest.mark.parametrize(
    ("model_name", "parameters", "flops"), [("l2fmamba_x2", 1.04e6, 36.59e9), ("l2fmamba_x4", 1.09e6, 37.99e9)]
)
def test_l2fmamba_complexity_matches_its_paper(model_name, parameters, flops):
    """The paper's Table II is under 1% higher, by about the cost of the layer norms."""
    complexity = cost.count_reference_complexity(find_model(model_name).load()[0], [[1, 5, 5, 32, 32]])
    assert complexity.parameter_count == pytest.approx(parameters, abs=0.005e6)
    assert 0.99 * flops < complexity.flop_count < flops
