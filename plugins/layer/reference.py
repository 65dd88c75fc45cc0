"""PyTorch references for the layer ops. See the kernels' docstrings for the operand shapes."""

from torch import Tensor
from torch.nn import functional as F

from ..depthwise import apply_depthwise_reference


def gate_expand(
    y: Tensor,
    x: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor,
    norm: Tensor,
    out_weight: Tensor,
    skip: Tensor,
    expand_weight: Tensor,
    expand_bias: Tensor,
    *,
    channels: int,
) -> tuple[Tensor, Tensor]:
    first, second, third, fourth = y.float().chunk(4, -1)
    scan_channels = channels * norm.shape[-1] // x.shape[-1]
    norm_scale, norm_shift = norm.unbind()
    y = _normalize(first + second + third + fourth, scan_channels) * norm_scale + norm_shift
    gate = normalize_and_project(x, gate_weight, gate_bias, channels)
    x = x * skip.to(x.dtype) + (y.to(x.dtype) * F.silu(gate)) @ out_weight
    return x, normalize_and_project(x, expand_weight, expand_bias, channels)


def contract_project(
    hidden: Tensor,
    x: Tensor,
    taps: Tensor,
    contract_weight: Tensor,
    contract_bias: Tensor,
    skip: Tensor,
    in_weight: Tensor | None,
    in_bias: Tensor | None,
    proj_weight: Tensor | None,
    *,
    channels: int,
) -> tuple[Tensor, ...]:
    hidden = F.gelu(apply_depthwise_reference(hidden, taps))
    x = x * skip.to(x.dtype) + (hidden @ contract_weight + contract_bias.to(x.dtype))
    if in_weight is None or in_bias is None:
        return (x,)
    z = normalize_and_project(x, in_weight, in_bias, channels)
    if proj_weight is None:
        return x, z
    z = F.silu(z)
    return x, z, z @ proj_weight


def conv_project(x: Tensor, taps: Tensor, proj_weight: Tensor) -> tuple[Tensor, Tensor]:
    z = F.silu(apply_depthwise_reference(x, taps))
    return z, z @ proj_weight


def normalize_and_project(x: Tensor, weight: Tensor, bias: Tensor, channels: int) -> Tensor:
    return _normalize(x.float(), channels).to(x.dtype) @ weight + bias.to(x.dtype)


def _normalize(x: Tensor, channels: int) -> Tensor:
    normed = F.layer_norm(x[..., :channels], (channels,))
    return normed if channels == x.shape[-1] else F.pad(normed, (0, x.shape[-1] - channels))
