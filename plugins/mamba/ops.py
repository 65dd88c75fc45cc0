"""The ops of the channels-first selective scan. Its three passes are those of `plugins.scan`, which has the second.

`kernels.scan_tiles` documents the operands: G groups of D channels share B and C, and each channel has N states.
"""

import math

import torch
import triton

from ..adapter.op import Launch, Lowering, TensorSpec, declare
from ..adapter.ptx import WARP_SIZE
from ..scan import MAX_CHUNKS, scan_carry
from . import kernels, reference

WARPS = 4
MAX_REGISTERS = 255  # by default the assembler saves registers, and issues each load too late to hide its latency
WARPS_PER_SM = 8  # as many as fit with that many registers
MAX_STATES_PER_LANE = 16
VECTOR_BYTES = 16
CHUNK_MULTIPLE = 8  # the longest tile
MIN_CHUNK = 32  # below this, a chunk's state causes more memory traffic than its tokens
MIN_STANDARD_CHUNK = 64
CPU_STATE_COUNT = 2**18  # across all chunks: they fit in the cache, and outweigh a step's overhead


def run_passes(
    lowering: Lowering,
    u: torch.Tensor,
    delta: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    c: torch.Tensor,
    skip: torch.Tensor | None,
    z: torch.Tensor | None,
    *,
    softplus: bool,
    chunk: int,
    return_last_state: bool,
) -> tuple[torch.Tensor, ...]:
    """Return y, and the last state if `return_last_state`, running each pass through `lowering`."""
    starts = None
    if chunk < u.shape[-1]:
        (summaries,) = lowering(mamba_summaries, u, delta, a, b, bias, *[None] * 4, softplus=softplus, chunk=chunk)
        (starts,) = lowering(scan_carry, summaries, a)
    inputs = u, delta, a, b, bias, c, skip, z, starts
    return lowering(mamba_outputs, *inputs, softplus=softplus, chunk=chunk, return_last_state=return_last_state)


def compute_chunk_length(
    u_shape: tuple[int, ...], a_shape: tuple[int, ...], sm_count: int | None, for_cpu: bool = False
) -> int:
    """Return the smallest chunk length for which all programs fit on `sm_count` SMs in one wave.

    If `sm_count` is None, as for the graph of standard ONNX ops, balance the step counts within and across chunks.
    """
    batch_size, _, length = u_shape
    if isinstance(length, torch.SymInt):  # a dynamic axis of an export
        return length
    if for_cpu:
        chunk_count = min(CPU_STATE_COUNT // (batch_size * math.prod(a_shape)), math.isqrt(length))
    elif sm_count is None:
        chunk_count = min(math.isqrt(length), length // MIN_STANDARD_CHUNK)
    else:
        thread_count = batch_size * _count_threads(a_shape)
        chunk_count = min(sm_count * WARPS_PER_SM * WARP_SIZE // thread_count, length // MIN_CHUNK, MAX_CHUNKS)
    # Chunking scans everything twice, so two chunks are no faster than one.
    return length if chunk_count <= 2 else math.ceil(length / (chunk_count * CHUNK_MULTIPLE)) * CHUNK_MULTIPLE


@declare(kernels.scan_tiles, reference.mamba_summaries)
def mamba_summaries(
    u: TensorSpec,
    delta: TensorSpec,
    a: TensorSpec,
    b: TensorSpec,
    bias: TensorSpec | None,
    *unused: None,
    softplus: bool,
    chunk: int,
) -> Launch:
    """Compute the final state from a zero initial state, and the sum of dt, for every chunk but the last."""
    group_count, state_count, channels = a.shape
    chunk_count = triton.cdiv(u.width, chunk) - 1
    summaries = TensorSpec((u.shape[0], chunk_count, group_count, state_count + 1, channels), torch.float32)
    return _configure_launch((None, None, summaries), [u, delta, b], a, softplus, chunk, chunk_count)


@declare(kernels.scan_tiles, reference.mamba_outputs)
def mamba_outputs(
    u: TensorSpec,
    delta: TensorSpec,
    a: TensorSpec,
    b: TensorSpec,
    bias: TensorSpec | None,
    c: TensorSpec,
    skip: TensorSpec | None,
    z: TensorSpec | None,
    starts: TensorSpec | None,
    *,
    softplus: bool,
    chunk: int,
    return_last_state: bool,
) -> Launch:
    """Compute y from the initial states `starts`. If `starts` is None, one chunk must cover the sequence."""
    last_state = TensorSpec((u.shape[0], *a.shape), torch.float32) if return_last_state else None
    sequences = list(filter(None, [u, delta, b, c, z]))
    return _configure_launch((u, last_state, None), sequences, a, softplus, chunk, triton.cdiv(u.width, chunk))


def _configure_launch(
    outputs: tuple[TensorSpec | None, ...],
    sequences: list[TensorSpec],
    a: TensorSpec,
    softplus: bool,
    chunk: int,
    chunk_count: int,
) -> Launch:
    batch_size, _, length = sequences[0].shape
    # A tile is one aligned load, so its length must divide that of a row.
    tile = math.gcd(length, chunk, *(VECTOR_BYTES // spec.dtype.itemsize for spec in sequences))
    thread_count = batch_size * chunk_count * _count_threads(a.shape)
    return Launch(
        outputs=outputs,
        grid=(triton.cdiv(thread_count, WARPS * WARP_SIZE), 1, 1),
        constants={
            "batch_size": batch_size,
            "tile_count": length // tile,
            "chunk_count": chunk_count,
            "tiles_per_chunk": chunk // tile,
            "G": a.shape[0],
            "N": a.shape[1],
            "D": a.shape[2],
            "SOFTPLUS": softplus,
            "TILE": tile,
            "CHANNELS": _count_channels_per_thread(a.shape),
            "LANES": _count_lanes(a.shape),
            "THREADS": WARPS * WARP_SIZE,
        },
        warps=WARPS,
        max_registers=MAX_REGISTERS,
    )


def _count_channels_per_thread(a_shape: tuple[int, ...]) -> int:
    """Return 2 if a group's channels form pairs, which then share the loads and conversions of B and C."""
    return math.gcd(a_shape[2], 2)


def _count_lanes(a_shape: tuple[int, ...]) -> int:
    """Return the number of threads, within one warp, that share a channel's states."""
    return min(WARP_SIZE, 1 << ((a_shape[1] - 1) // MAX_STATES_PER_LANE).bit_length())


def _count_threads(a_shape: tuple[int, ...]) -> int:
    """Return the thread count for one chunk of one sample."""
    group_count, _, channels = a_shape
    return group_count * channels // _count_channels_per_thread(a_shape) * _count_lanes(a_shape)
