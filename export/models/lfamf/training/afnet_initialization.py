"""Initializes AFNet as the residual that turns the geometric blend into a bilinear blend of the warped corners.

This gains 1 dB, and training does not converge to it. The head computes the geometric residual of every view from the
features of about two rows of views, so the angular convolutions must first propagate every other row to those.
"""

import itertools

import torch
from torch import Tensor

from ..reference import AFNet, AttentionBlock

# A basis for the differences between the four warped corners: vertical, horizontal and diagonal.
CORNER_DIFFERENCES = torch.tensor([[1.0, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]]) / 4
SIGNS = torch.tensor([1.0, -1])  # a signed value passes a ReLU as a pair of channels
PAIR_GAIN = 1.1  # lrelu(x) - lrelu(-x), over x
FEATURE_GAIN, HIDDEN_GAIN = 12, 6  # the differences are small; these scale them to the magnitude of a feature
GEOMETRIC_LOGIT_BIAS = 4  # the initial logit margin of the geometric views over the learned views
GEOMETRIC_RESIDUAL_INDEX = 1  # among the head's four outputs

# The feature channels that are initialized explicitly. The others keep their random initialization.
CONSTANT_CHANNEL, LAST_ROW_CHANNEL = 0, 1
OWN_VIEW_CHANNELS = torch.arange(2, 8).reshape(3, 2)  # [difference, sign], of the view itself
ROW_OFFSET_CHANNELS = {
    offset: 8 + 3 * index + torch.arange(3) for index, offset in enumerate((1, 2, 3, 4, -1, -2, -3, -4))
}
RESERVED_CHANNEL_COUNT = 32


def compute_bilinear_residuals(view_count: int, device: torch.device | None = None) -> Tensor:
    """Return [corner, u, v]: each corner's bilinear weight minus its weight of 1/4 in a uniform blend."""
    ramp = torch.linspace(1, 0, view_count, device=device)
    return torch.stack([rows.outer(columns) for rows, columns in itertools.product((ramp, 1 - ramp), repeat=2)]) - 0.25


@torch.no_grad()
def initialize_afnet(afnet: AFNet, view_count: int) -> None:
    """Initialize `afnet` in place. It must have the paper's 64 features and at least two attention blocks."""
    first, blocks = afnet.first, afnet.attention_blocks
    assert first.bias is not None
    first.weight[:RESERVED_CHANNEL_COUNT], first.bias[:RESERVED_CHANNEL_COUNT] = 0, 0
    first.bias[CONSTANT_CHANNEL] = 1
    first.weight[OWN_VIEW_CHANNELS, :4, 1, 1] = FEATURE_GAIN * SIGNS[:, None] * CORNER_DIFFERENCES[:, None]
    for block in blocks:
        block.merge.weight[:RESERVED_CHANNEL_COUNT] = 0
        block.angular_2.weight[:RESERVED_CHANNEL_COUNT] = 0
    _propagate_rows(blocks[0], start_offset=0)
    _propagate_rows(blocks[1], start_offset=2)
    _mark_last_row(blocks[0])
    _initialize_head(afnet, view_count)


def _make_difference_selector(row_offset: int, feature_count: int) -> Tensor:
    """Return weights [difference, channel] that select the corner differences of the view `row_offset` rows below."""
    selector = torch.zeros(3, feature_count)
    if row_offset:
        selector[range(3), ROW_OFFSET_CHANNELS[row_offset]] = 1
    else:
        selector[torch.arange(3)[:, None], OWN_VIEW_CHANNELS] = SIGNS
    return selector


def _propagate_rows(block: AttentionBlock, start_offset: int) -> None:
    """Make each angular convolution of `block` move the differences one row beyond `start_offset`, up and down."""
    inner, outer = block.angular_1.weight, block.angular_2.weight
    for direction, units in ((1, OWN_VIEW_CHANNELS), (-1, OWN_VIEW_CHANNELS + OWN_VIEW_CHANNELS.numel())):
        inner[units] = 0
        inner[units, :, 1 + direction, 1] = (
            SIGNS[:, None] * _make_difference_selector(direction * start_offset, len(inner))[:, None]
        )
        for extra_offset in (0, 1):
            channels = ROW_OFFSET_CHANNELS[direction * (start_offset + 1 + extra_offset)]
            outer[channels[:, None], units, 1 + direction * extra_offset, 1] = SIGNS / PAIR_GAIN


def _mark_last_row(block: AttentionBlock) -> None:
    """Make `block` flag the last row: the constant channel minus that of the row below, which is zero padding there."""
    block.angular_1.weight[LAST_ROW_CHANNEL] = 0
    block.angular_1.weight[LAST_ROW_CHANNEL, CONSTANT_CHANNEL, 1:, 1] = SIGNS
    block.angular_2.weight[LAST_ROW_CHANNEL, LAST_ROW_CHANNEL, 1, 1] = 1


def _initialize_head(afnet: AFNet, view_count: int) -> None:
    """Assign each novel view a hidden unit of `afnet`, which reads that view's differences in the reference row."""
    hidden, out = afnet.head_hidden, afnet.head_out
    assert hidden.bias is not None and out.bias is not None
    hidden.weight[:, [CONSTANT_CHANNEL, LAST_ROW_CHANNEL]] = 0
    reference_row = view_count - 1 - max(ROW_OFFSET_CHANNELS)
    first_position = GEOMETRIC_RESIDUAL_INDEX * out.stride[0]
    coefficients = torch.einsum("dc,cuv->uvd", 4 * CORNER_DIFFERENCES, compute_bilinear_residuals(view_count))
    new_views = [
        view for view in itertools.product(range(view_count), repeat=2) if not set(view) <= {0, view_count - 1}
    ]
    for unit, (row, column) in enumerate(new_views):
        position = min(
            (reference_row * view_count + column) // hidden.stride[0], first_position + out.kernel_size[0] - 1
        )
        depth = reference_row * view_count + column - position * hidden.stride[0]
        selector = coefficients[row, column] @ _make_difference_selector(row - reference_row, hidden.in_channels)
        hidden.weight[unit], hidden.bias[unit] = 0, 1  # the bias keeps its ReLU in the linear region
        hidden.weight[unit, :, depth, 1, 1] = selector * HIDDEN_GAIN / FEATURE_GAIN
        out.weight[:, unit] = 0
        out.weight[row * view_count + column, unit, position - first_position, 1, 1] = 1 / HIDDEN_GAIN
        out.bias[row * view_count + column] = -1 / HIDDEN_GAIN

    # Both logits share the head's weights, so the margin must come from the input: only the last reads the last row.
    hidden.weight[-1], hidden.bias[-1] = 0, 0
    hidden.weight[-1, LAST_ROW_CHANNEL, -1, 1, 1] = 1
    out.weight[:, -1] = 0
    out.weight[:, -1, -1, 1, 1] = -GEOMETRIC_LOGIT_BIAS
