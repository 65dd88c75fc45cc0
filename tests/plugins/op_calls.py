"""Recording of the op calls that a fused network makes, so that each kernel can be tested in isolation."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from calibration.simulation import Fp32AccumulationMode
from export.models import find_model
from export.models.l2fmamba.random_weights import create_random_l2fmamba
from export.models.lfamf.random_weights import create_random_lfamf
from export.models.lfamf.reference import Config
from export.target import Target
from plugins.adapter.op import Op, run_reference
from tests.support.networks import TINY_CONFIG, as_runner, create_signature, generate_random_inputs

H100_SM_COUNT = 132
# (model name, batch size, tile). test_ptx.py and test_driver_launch.py share their kernels through Triton's cache.
FP32_CASES = [("l2fmamba_x2", 2, (3, 5)), ("lfamf_8x8", 2, (4, 12))]
# A small network of each family, and a tile that is not a multiple of any block size.
SMALL_CASES = {
    "l2fmamba_x2": (partial(create_random_l2fmamba, replace(TINY_CONFIG, views=2)), (3, 5)),
    "lfamf_7x7": (partial(create_random_lfamf, Config(7, 8, 16, 1, 1)), (4, 4)),
}


class OpCall(NamedTuple):
    op: Op
    tensors: tuple[torch.Tensor | None, ...]
    options: dict[str, Any]

    @property
    def plugin(self):
        return self.op.specialize(*self.tensors, **self.options)


def create_random_network(model_name):
    """Return a shallow network with random weights and the widths of the default weights of `model_name`."""
    model = find_model(model_name)
    return model.create_test_network(model.load()[0])


def record_op_calls(model_name, network, dtype, batch_size, tile, sm_count=H100_SM_COUNT):
    """Run `network` on the references, and return the first call of each distinct plugin, keyed by plugin name."""
    calls = {}

    def record_call(op, *tensors, **options):
        call = OpCall(op, tensors, options)
        calls.setdefault(call.plugin.name, call)
        return run_reference(op, *tensors, **options)

    graph = create_signature(network, batch_size, *tile)
    fused = find_model(model_name).fuse(network, Target(dtype, record_call, sm_count))
    with Fp32AccumulationMode():
        as_runner(fused, graph)(generate_random_inputs(graph))
    return calls


def select_one_per_op(plugins):
    """Return, for each op in `plugins`, its first plugin with the most operands, which has every optional stage."""
    selected = {}
    for plugin in sorted(plugins, key=lambda plugin: -len(plugin.input_specs + plugin.output_specs)):
        selected.setdefault(plugin.op, plugin)
    return list(selected.values())


def record_one_call_per_op(*arguments):
    """Return the calls of `record_op_calls(*arguments)` that `select_one_per_op` selects."""
    calls = record_op_calls(*arguments)
    return [calls[plugin.name] for plugin in select_one_per_op(call.plugin for call in calls.values())]


def record_small_network_calls(model_name):
    """Return one FP16 call of each op of `SMALL_CASES[model_name]`.

    LFAMF's 49 views are cut to 4: each view is a separate program, so more would only add time.
    """
    create_network, tile = SMALL_CASES[model_name]
    calls = []
    for op, tensors, options in record_one_call_per_op(model_name, create_network(), torch.float16, 1, tile):
        tensors = [tensor[:, :4] if tensor is not None and tensor.shape[1:2] == (49,) else tensor for tensor in tensors]
        calls.append(OpCall(op, tuple(tensors), options | ({"views": 2} if "views" in options else {})))
    return calls
