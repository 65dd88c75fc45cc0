"""The selective scan with a backward pass, in FP32. The operands are those of `plugins.scan`, and:

dt   [batch, U, V, H, W, 4 * D]: each direction's step size, after its softplus
dy   [batch, U, V, H, W, D]: the gradient with respect to the sum of the four directions
"""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn import functional as F

from .. import scan
from ..adapter.op import Launch, Lowering, TensorSpec, declare
from ..scan.layout import DIRECTIONS, ScanLayout
from . import kernels, reference

MAX_CHUNK = 128  # the decay's gradient is a running difference, whose rounding error grows along a chunk
CHANNELS_PER_WARP = 32


class SelectiveScanFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, z: Tensor, proj: Tensor, weights: Tensor, lowering: Lowering, options: dict[str, Any]
    ) -> Tensor:
        starts = scan.compute_start_states(lowering, z, proj, weights, **options)
        ctx.lowering = lowering
        ctx.options = options
        ctx.save_for_backward(z, proj, weights, starts)
        (y,) = lowering(scan.scan_outputs, z, proj, weights, starts, **options)
        return _sum_directions(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        z, proj, weights, starts = ctx.saved_tensors
        lowering = ctx.lowering
        options = ctx.options
        layout = ScanLayout.from_weights_shape(weights.shape, options["states"])
        directions, _, channels = weights.shape

        # In the einsums, t is the token, k the direction, r the rank and d the channel.
        dt_weights = weights[:, layout.dt_weight_rows]
        proj_columns = proj.shape[-1] // directions
        r = proj.reshape(-1, directions, proj_columns)[..., layout.r_columns]
        before_softplus = torch.einsum("tkr,krd->tkd", r, dt_weights) + weights[:, layout.dt_bias_row]
        dt = F.softplus(before_softplus).reshape(*z.shape[:-1], -1)

        adjoints = None
        if starts is not None:
            (summaries,) = lowering(adjoint_summaries, dt, proj, dy, weights, **options)
            (adjoints,) = lowering(scan.scan_carry, summaries, weights)
        dz, ddt, dbc, da = lowering(scan_gradients, z, dt, proj, dy, weights, starts, adjoints, **options)

        dz = _sum_directions(dz) + dy * weights[:, layout.skip_row].sum(0)
        ddt = ddt.reshape(-1, directions, channels) * before_softplus.sigmoid()
        dr = torch.einsum("tkd,krd->tkr", ddt, dt_weights)
        dproj = torch.cat([dr, dbc.reshape(-1, directions, 2 * layout.states)], -1)
        dproj = F.pad(dproj, (0, proj_columns - dproj.shape[-1])).reshape(proj.shape)
        dweights = torch.empty_like(weights)
        dweights[:, layout.a_rows] = da.sum((0, 1))
        dweights[:, layout.dt_weight_rows] = torch.einsum("tkr,tkd->krd", r, ddt)
        dweights[:, layout.dt_bias_row] = ddt.sum(0)
        dweights[:, layout.skip_row] = (dy * z).reshape(-1, channels).sum(0)
        return dz, dproj, dweights, None, None


@declare(kernels.adjoint_summaries, reference.adjoint_summaries)
def adjoint_summaries(
    dt: TensorSpec, proj: TensorSpec, dy: TensorSpec, weights: TensorSpec, *, order: str, states: int, chunk: int
) -> Launch:
    """Compute the adjoint's equivalent of `scan_summaries`, from the last chunk to the second, for `scan_carry`."""
    sequence_count, length = scan.get_sequence_shape(dy.shape, order)
    chunk_count = triton.cdiv(length, chunk) - 1
    summaries = scan.create_summaries_spec(sequence_count, chunk_count, states=states, channels=dy.width)
    constants = scan.compute_scan_constants(dy, proj, weights, order=order, states=states, chunk=chunk)
    return _configure_launch((summaries,), constants, chunk_count, sequence_count)


@declare(kernels.scan_gradients, reference.scan_gradients)
def scan_gradients(
    z: TensorSpec,
    dt: TensorSpec,
    proj: TensorSpec,
    dy: TensorSpec,
    weights: TensorSpec,
    starts: TensorSpec | None,
    adjoints: TensorSpec | None,
    *,
    order: str,
    states: int,
    chunk: int,
) -> Launch:
    """Compute (dz, ddt, dbc) per token and direction, and da per chunk."""
    sequence_count, length = scan.get_sequence_shape(z.shape, order)
    chunk_count = triton.cdiv(length, chunk)
    dbc = z.with_width(DIRECTIONS.value * 2 * states)
    da = TensorSpec((sequence_count, chunk_count, DIRECTIONS.value, states, z.width), torch.float32)
    constants = scan.compute_scan_constants(z, proj, weights, order=order, states=states, chunk=chunk)
    return _configure_launch((dt, dt, dbc, da), constants, chunk_count, sequence_count)


def _configure_launch(
    outputs: tuple[TensorSpec, ...], constants: dict[str, int], chunk_count: int, sequence_count: int
) -> Launch:
    return Launch(
        outputs=outputs,
        grid=(chunk_count, sequence_count, DIRECTIONS.value),
        constants=constants | {"PADDED_N": triton.next_power_of_2(constants["N"])},
        warps=max(1, constants["D"] // CHANNELS_PER_WARP),
    )


def _sum_directions(values: Tensor) -> Tensor:
    return values.unflatten(-1, (DIRECTIONS.value, -1)).sum(-2)
