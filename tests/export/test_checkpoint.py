"""Checkpoint loading: accepted formats, error messages, and untrusted pickles."""

import argparse
import collections
import enum
import logging
import os
import pathlib
import shutil
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from export.checkpoint import read_checkpoint
from export.models import find_model
from export.models.l2fmamba.random_weights import create_random_l2fmamba
from export.models.l2fmamba.reference import Config
from lftrt.cli.main import main
from runtime import InputError
from tests.support.networks import convert_to_checkpoint

CONFIG = Config(scale=2, blocks=2, channels=20, states=5, ratio=2)
MODEL = find_model("l2fmamba_x2")
KEY = "layers.4.blocks.0.op_mac.out_proj.weight"
save_legacy_format = partial(torch.save, _use_new_zipfile_serialization=False)


@pytest.fixture
def tensors():
    return convert_to_checkpoint(create_random_l2fmamba(CONFIG))


def make_training_state(tensors):
    state_dict = {f"module.{key}": tensor for key, tensor in tensors.items()}
    state_dict["module.mask_token"] = torch.zeros(1, 20)
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True)]).state_dict()
    extras = {"epoch": 3, "psnr": np.float64(31.5), "args": argparse.Namespace(lr=1e-4), "optimizer": optimizer}
    extras |= {"losses": np.arange(3.0), "output_directory": pathlib.Path("runs"), "loss": torch.tensor(0.5)}
    return {"state_dict": state_dict, **extras}


@pytest.mark.parametrize(
    "save",
    [
        safetensors.torch.save_file,
        torch.save,
        lambda tensors, path: torch.save(make_training_state(tensors), path),
        lambda tensors, path: torch.save(make_training_state(tensors), path, pickle_protocol=3),
        lambda tensors, path: torch.save(make_training_state(tensors), path, pickle_protocol=4),
        lambda tensors, path: torch.save(make_training_state(tensors), path, pickle_protocol=5),
        lambda tensors, path: torch.save({"model": tensors, "epoch": 3}, path),
        lambda tensors, path: torch.save({"model": "l2fmamba", "model_state_dict": tensors}, path),
        lambda tensors, path: torch.save({"params": tensors}, path),
        lambda tensors, path: torch.save(tensors | {"scores": np.ones(3, np.float32)}, path),
        save_legacy_format,
        lambda tensors, path: save_legacy_format(make_training_state(tensors), path),
        lambda tensors, path: torch.save({"_orig_mod." + key: value.double() for key, value in tensors.items()}, path),
        lambda tensors, path: torch.save(tensors | {"epoch": 1, "mla.0.total_ops": torch.zeros(1)}, path),
    ],
)
def test_load_accepts_common_formats(tmp_path, tensors, save):
    save(tensors, tmp_path / "saved")
    network, _ = MODEL.load((tmp_path / "saved").rename(tmp_path / os.fsdecode(b"mod\xe8le final.PTH")))
    assert network.config == CONFIG
    torch.testing.assert_close(convert_to_checkpoint(network), tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda tensors: tensors.pop(KEY), f"{KEY}' is missing"),
        (lambda tensors: tensors[KEY][3].fill_(torch.nan), f"{KEY}' contains NaN"),
        (lambda tensors: tensors.update({KEY: tensors[KEY].T}), rf"{KEY}' has shape \[40, 20\], expected \[20, 40\]"),
        (lambda tensors: tensors.update({KEY: tensors[KEY].to(torch.int8)}), "before quantization"),
        (lambda tensors: tensors.update({"head.weight": torch.ones(1)}), "'head.weight' is an unexpected key"),
        (lambda tensors: tensors.update({"layers.0.spa_trans.norm.bias": torch.ones(1)}), "LFTransMamba"),
        (lambda tensors: tensors.update({"upsampling.0.weight": torch.ones(320, 20, 1, 1)}), "4x, expected 2x"),
        (lambda tensors: tensors.update({"layers.0.blocks.0.op_sai.A_logs": torch.ones(60, 5)}), "expected 80 or 160"),
        (lambda tensors: tensors.pop("conv_init0.0.weight"), "another architecture"),
        (lambda tensors: tensors.update({KEY: tensors[KEY].to("meta")}), "no values"),
        (lambda tensors: tensors.update({KEY: tensors[KEY].to_sparse()}), "sparse"),
        (lambda tensors: tensors.update({KEY: torch.zeros(1).expand(2**20, 2**20)}), "expands to over"),
        (lambda tensors: tensors.update(params=dict(tensors), net=dict(tensors)), "'params', 'net'.*--weights-key"),
        (lambda tensors: tensors.update({KEY.replace("op_mac", "module.op_mac"): tensors[KEY]}), "differ only by"),
        (lambda tensors: tensors.clear(), "no tensors"),
    ],
)
def test_invalid_checkpoint_error_names_cause(tmp_path, tensors, corrupt, message):
    corrupt(tensors)
    torch.save(tensors, tmp_path / "bad.pth")
    with pytest.raises(InputError, match=rf"bad\.pth.*{message}"):
        MODEL.load(tmp_path / "bad.pth")


@pytest.mark.parametrize("size_fraction", [0, 0.001, 0.5, 0.999])
@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save, save_legacy_format])
def test_truncated_file_is_rejected(tmp_path, tensors, save, size_fraction):
    save(tensors, path := tmp_path / "checkpoint")
    os.truncate(path, int(path.stat().st_size * size_fraction))
    with pytest.raises(InputError, match="truncated"):
        MODEL.load(path)


@pytest.mark.parametrize(
    ("checkpoint_model", "loading_model"), [("lfamf_7x7", "l2fmamba_x2"), ("l2fmamba_x2", "lfamf_7x7")]
)
def test_other_architecture_is_rejected(checkpoint_model, loading_model):
    with pytest.raises(InputError, match="another architecture"):
        find_model(loading_model).load(find_model(checkpoint_model).starter_weights)


@pytest.mark.parametrize("save", [torch.save, partial(torch.save, pickle_protocol=4), save_legacy_format])
def test_pickle_cannot_execute_code(tmp_path, tensors, save):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    save({"state_dict": tensors, "hook": DirectoryCreator()}, tmp_path / "code.pth")
    assert MODEL.load(tmp_path / "code.pth")[0].config == CONFIG
    assert not (tmp_path / "created").exists()


class Settings(dict):
    """Stands for a configuration library's node."""


class Schedule(list):
    pass


class Mode(enum.Enum):
    TRAIN = 1


def add_prefix(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


def make_configuration():
    settings = Settings(rate=1e-4, schedule=Schedule([1, 2]), modes={Mode.TRAIN: collections.deque([1])})
    settings["parent"] = settings
    settings["random"] = np.random.default_rng(0), torch.Generator(), partial(torch.optim.Adam, lr=1)
    settings["tensors"] = torch.ones(1, dtype=torch.uint16), torch.ones(1, dtype=torch.complex64)
    return settings


@pytest.fixture
def messages(caplog):
    caplog.set_level(logging.INFO, "lftrt")
    return caplog


@pytest.mark.parametrize(
    ("make_checkpoint", "ema_name", "raw_key"),
    [
        (lambda raw, ema: {"params": raw, "params_ema": ema}, "params_ema", "params"),
        (
            lambda raw, ema: {"state_dict": add_prefix("module.", raw), "state_dict_ema": add_prefix("module.", ema)},
            "state_dict_ema",
            "state_dict",
        ),
        (
            lambda raw, ema: {
                "state_dict": {"step_counter": torch.zeros(1)}
                | add_prefix("generator.", raw)
                | add_prefix("generator_ema.", ema)
            },
            "state_dict.generator_ema",
            "generator",
        ),
        (lambda raw, ema: raw | add_prefix("modelEMA.module.", ema), "modelEMA", "."),
        (lambda raw, ema: {"schema": raw, "ema": {"decay": 0.99, "shadow": ema}}, "ema.shadow", "schema"),
        (  # MMEngine's EMAHook swaps the two
            lambda raw, ema: {
                "state_dict": ema,
                "ema_state_dict": {"steps": torch.tensor(9)} | add_prefix("module.", raw),
            },
            "state_dict",
            "ema_state_dict",
        ),
    ],
)
def test_ema_weights_are_preferred(tmp_path, tensors, messages, make_checkpoint, ema_name, raw_key):
    raw = {key: tensor + 1 for key, tensor in tensors.items()}
    torch.save(make_checkpoint(raw, tensors), path := tmp_path / "run.pth")
    torch.testing.assert_close(MODEL.load(path)[1], tensors, rtol=0, atol=0)
    (message,) = messages.messages
    assert message.startswith(f"{path}: using the EMA weights under '{ema_name}'; --weights-key can select")
    assert "ignoring" not in message
    torch.testing.assert_close(MODEL.load(path, raw_key)[1], raw, rtol=0, atol=0)
    assert "EMA weights" not in messages.messages[1]
    with pytest.raises(InputError, match=f"no weights under 'best'; --weights-key may be '{ema_name}'"):
        MODEL.load(path, "best")


@pytest.mark.parametrize(
    "make_checkpoint",
    [
        lambda tensors: {"state_dict": add_prefix("model.", tensors), "epoch": 3},
        lambda tensors: add_prefix("generator.", tensors) | {"discriminator.head.weight": torch.ones(2)},
        lambda tensors: {"state_dict": add_prefix("_orig_mod.module.", tensors)},
        lambda tensors: {"state_dict": {k.replace(".blocks.", "._orig_mod.blocks."): v for k, v in tensors.items()}},
        lambda tensors: {"netG": tensors, "netD": {f"layer{index}.weight": torch.ones(1) for index in range(300)}},
        lambda tensors: [tensors, {"state": {0: {"exp_avg": torch.ones(1)}}}, 3],
        lambda tensors: {"model": tensors, "config": make_configuration()},
        lambda tensors: Settings(model=tensors),
    ],
)
def test_weights_are_found_under_any_prefix(tmp_path, tensors, make_checkpoint):
    torch.save(make_checkpoint(tensors), tmp_path / "run.pth")
    torch.testing.assert_close(MODEL.load(tmp_path / "run.pth")[1], tensors, rtol=0, atol=0)


@pytest.mark.parametrize("model_name", ["l2fmamba_x4", "lfamf_7x7", "lfamf_8x8"])
def test_plain_weights_load_whole_and_silently(messages, model_name):
    model = find_model(model_name)
    assert model.load()[1].keys() == safetensors.torch.load_file(model.starter_weights).keys()
    assert not messages.messages


def test_unused_weights_are_named(tmp_path, tensors, messages):
    state_dict = add_prefix("body.", tensors) | {"head.weight": torch.ones(2)}
    torch.save({"model": state_dict, "ema": {"shadow_params": list(tensors.values())}}, tmp_path / "run.pth")
    MODEL.load(tmp_path / "run.pth")
    assert "using the weights under 'model.body'; ignoring 'model.head', 'ema'" in messages.text


def test_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "model.pth").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(InputError, match="Git LFS pointer"):
        MODEL.load(tmp_path / "model.pth")


def test_pickled_model_is_rejected(tmp_path):
    torch.save(torch.nn.Sequential(torch.nn.Linear(1, 1)), tmp_path / "model.pth")
    with pytest.raises(InputError, match=r"pickled model.*save its state_dict"):
        MODEL.load(tmp_path / "model.pth")


KEY_PATHS = st.lists(st.sampled_from(["model", "module", "net", "ema", "0"]), max_size=3)


@given(st.lists(KEY_PATHS, min_size=1, max_size=5), KEY_PATHS, KEY_PATHS, st.booleans())
def test_user_network_keys_round_trip(tmp_path_factory, modules, nesting, prefix, is_compiled):
    """A network's own keys may contain the names of wrappers and containers."""
    keys = sorted({".".join([*module, "weight"]) for module in modules})
    expected = {key: torch.tensor(index) for index, key in enumerate(keys)}
    checkpoint = {".".join([*prefix, key]): tensor for key, tensor in expected.items()}
    if is_compiled:
        checkpoint = {key.replace("net.", "net._orig_mod."): tensor for key, tensor in checkpoint.items()}
    for key in nesting:
        checkpoint = {key: checkpoint, "epoch": 1}
    torch.save(checkpoint, path := tmp_path_factory.getbasetemp() / "user.pth")
    assert read_checkpoint(path, keys) == expected


def test_rebuild_keeps_selected_weights(tiny_bundle, tmp_path, capsys):
    """Release 0.5.0 took the raw weights of a checkpoint that also has EMA weights, as --weights-key does here."""
    bundle = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    stored_weights = (bundle / "weights.safetensors").read_bytes()
    raw = safetensors.torch.load(stored_weights)
    ema = {key: tensor * 0.99 for key, tensor in raw.items()}
    torch.save({"state_dict": raw, "state_dict_ema": ema}, tmp_path / "run.pth")
    options = ["--backend", "onnxruntime", "--precision", "fp32", "--tile", "8", "--batch", "2", "--no-replace"]
    command = ["engine", "l2fmamba_x2", "-o", str(bundle), "--weights", str(tmp_path / "run.pth"), *options]

    assert main(command) == 1
    errors = capsys.readouterr().err
    assert "using the EMA weights under 'state_dict_ema'" in errors and "does not match these weights" in errors
    assert main([*command, "--weights-key", "state_dict"]) == 0
    assert main(["rebuild", str(bundle)]) == 0
    assert (bundle / "weights.safetensors").read_bytes() == stored_weights


def test_state_dict_is_preferred_to_larger_dictionaries(tmp_path):
    weights = {"weight": torch.zeros(1)}
    others = {"best": {"weight": torch.ones(1)}, "learner": {"a": torch.ones(1), "b": torch.ones(1)}}
    torch.save(others | {"state_dict": weights}, path := tmp_path / "run.resume")
    assert read_checkpoint(path) == read_checkpoint(path, ["weight"]) == weights
