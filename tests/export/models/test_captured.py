"""Recording a network's ops, against running the network itself."""

from dataclasses import replace

import hypothesis.strategies as st
import numpy as np
import pytest
import torch
from hypothesis import given
from torch import nn
from torch.nn import functional as F

from export.graph_diagnosis import verify_graph
from export.imported.user_code import run_user_code
from export.models.captured.fused import FusedGraph
from export.models.captured.memory import find_max_pixels
from export.models.captured.network import CapturedNetwork
from export.models.captured.rewrites import fold_columns
from export.models.model import Model
from export.models.network import Network
from export.target import Target
from runtime.errors import BundleError, InputError, ParityError
from runtime.geometry import Geometry


class FunctionNetwork(Network):
    geometry = Geometry(2, 2, 1)

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, luma):
        with run_user_code("running"):
            return self.function(luma)


def capture(function, size=(1, 8, 8)):
    return CapturedNetwork.capture(FunctionNetwork(function), "test", size)


def create_luma(batch=1, length=8):
    return torch.rand(batch, 2, 2, length, length, generator=torch.Generator().manual_seed(1))


def write_through_views(x):
    result = torch.zeros(x.shape)
    earlier_view = result[:, 1]
    result[..., 1:-1, ::3] += x[..., 2:, ::3]
    result.permute(0, 4, 1, 2, 3)[:, -1] = x[..., 0]
    result.view(4, 64).t()[5:9].mul_(3)
    result[0, 0, 0, :2].zero_()
    result[..., 3] = 0.5
    return result + earlier_view.unsqueeze(1)


def modify_chunks(x):
    x = x.clone()
    first, second = x.chunk(2, 1)
    first.sub_(second)
    for row in x.unbind(3)[:2]:
        row.clamp_(min=0.25)
    torch.mul(x, 2, out=x)
    return x.unsqueeze_(0)[0]


def reuse_constant_after_write(x):
    offset = torch.ones(8)
    y = x + offset
    offset[2:] = 5
    return y * offset


def index_with_masks(x):
    y = x.clone()
    y[x > 0.5] = 0
    y[..., torch.arange(8) < 4] = x[..., torch.arange(8) % 2 == 0]
    return y.masked_fill_(y < 0.1, 1)


def convert_types(x):
    ramp = torch.from_numpy(np.linspace(0, 1, 8)) + torch.arange(8).numpy().sum()
    return ((x.double() * ramp).float() + (x * 4).long() + x.data + x.new_ones(1)).type_as(x)


@pytest.mark.parametrize(
    "function", [write_through_views, modify_chunks, reuse_constant_after_write, index_with_masks, convert_types]
)
def test_stored_graph_matches_eager_on_another_input(function, tmp_path):
    (tmp_path / "network").write_bytes(capture(function).serialize())
    network, luma = CapturedNetwork.read(tmp_path / "network"), create_luma()
    expected = function(luma.clone())
    torch.testing.assert_close(network(luma)[0], expected)
    torch.testing.assert_close(FusedGraph(network, Target())(luma)[0], expected)


def test_python_loops_on_constants_leave_no_nodes():
    def add_mask(x):
        mask = torch.zeros(8, 8)
        for row, column in np.ndindex(8, 8):
            mask[row, column] = row > column
        return x + mask

    assert [node.op_name for node in capture(add_mask).graph.nodes] == ["add"]


@pytest.mark.parametrize(
    ("function", "op_name"),
    [
        (lambda x: x if x.mean() > 0 else -x, "item"),
        (lambda x: torch.from_numpy(x.numpy()), "numpy"),
        (lambda x: x + x[x > 0.5].sum(), "index"),
        (lambda x: x + x.nonzero().sum(), "nonzero"),
        (lambda x: x + torch.randn_like(x), "randn_like"),
        (lambda x: (x + 1).diagonal(0, 3, 4).add_(1), "add_"),
    ],
)
def test_unexportable_op_is_named_with_its_line(function, op_name):
    with pytest.raises(InputError, match=f"`{op_name}` at test_captured.py:{function.__code__.co_firstlineno}: "):
        capture(function)


def test_verification_rejects_hidden_state_and_mixed_batches():
    calls = []
    for network in (capture(lambda x: x * len(calls.append(0) or calls)), capture(lambda x: x - x.mean(), (2, 8, 8))):
        inputs = {"luma": create_luma(network.size[0]).numpy()}
        with pytest.raises(ParityError, match="recorded graph differs"):
            verify_graph(network, inputs, network.run(inputs))


@given(*[st.tuples(st.integers(low, high), st.integers(low, high)) for low, high in ((1, 3), (1, 2), (0, 2), (1, 4))])
def test_fold_rewrite_matches_col2im(kernel, dilation, padding, stride):
    for options in ((kernel, dilation, padding, stride), (kernel, (1, 1), padding, kernel)):
        columns = torch.rand_like(F.unfold(torch.zeros(2, 3, 7, 9), *options))
        torch.testing.assert_close(fold_columns(columns, (7, 9), *options), F.fold(columns, (7, 9), *options))


def test_fp16_keeps_image_path_and_epsilon_in_fp32():
    weight = torch.full((2, 2, 1, 1), 0.5)

    def add_features(x):
        features = F.conv2d(F.conv2d(x[0], weight), weight - weight)
        return x + features / (features.abs() + 1e-12)

    luma = create_luma()
    assert torch.equal(FusedGraph(capture(add_features), Target(torch.float16))(luma)[0], luma)


def test_fixed_tile_network_runs_on_smaller_patches():
    fused = FusedGraph(capture(lambda x: 2 * x.view(1, 2, 2, 8, 8)), Target())
    luma = create_luma(length=5)
    assert torch.equal(fused(luma)[0], 2 * luma)


def test_memory_estimate_follows_quadratic_attention():
    def apply_attention(x):
        tokens = x.reshape(1, 4, -1, 1)
        return F.scaled_dot_product_attention(tokens, tokens, tokens).view(x.shape)

    max_elements = 10**8
    pixel_count = find_max_pixels(capture(apply_attention), max_elements)
    assert max_elements / 10 < 4 * pixel_count**2 < max_elements
    assert find_max_pixels(capture(torch.sin), max_elements) > max_elements / 100


def test_stored_graph_calls_only_aten_ops():
    node = replace(capture(torch.sin).graph.nodes[0], op="sin.__class__")
    with pytest.raises(BundleError, match="is not in PyTorch"):
        node.run(lambda name: create_luma())


def test_model_needs_only_a_reference_network(tmp_path):
    torch.save({"gain": torch.tensor([3.0])}, tmp_path / "weights.pth")
    model = Model("gain", lambda tensors: FunctionNetwork(tensors["gain"].mul))
    network, _ = model.load(tmp_path / "weights.pth")
    fused, luma = model.fuse(network, Target()), create_luma()
    assert isinstance(fused, nn.Module) and torch.equal(fused(luma)[0], 3 * luma)
