"""The four-direction selective scan over a light field, chunked across the GPU's SMs, with no permuted copies.

Each direction traverses the tokens in its own order, and for each channel computes

    dt    = softplus(r @ dt_weights + dt_bias)
    state = exp(dt * A) * state + dt * z * B      (N values)
    y     = C @ state + skip * z

z        [batch, U, V, H, W, D], where D is a power of two, at least 16
proj     [batch, U, V, H, W, direction * column]: r (R values), B (N) and C (N), packed as in `ScanLayout`
weights  [direction, row, D], FP32: A (N rows), dt_weights (R), dt_bias and skip, packed as in `ScanLayout`
y        [batch, U, V, H, W, direction * D]: the four directions, not yet summed
"""

import math
from dataclasses import replace

import torch
import triton

from ..adapter.compiled_kernel import DEFAULT_CONFIG
from ..adapter.op import Launch, LaunchConfig, Lowering, TensorSpec, declare
from . import kernels, reference
from .layout import DIRECTIONS, ScanLayout

CHANNELS_PER_PROGRAM = 64
CHANNELS_PER_WARP = 16  # in all four directions: each thread computes two channels of one direction
WARPS_PER_SM = 12  # three per scheduler hide the load latency; more would only add chunk states
ALTERNATIVE_LANE_COUNTS = (2, 4)  # threads that share one channel's states; the default is 1
MIN_CHUNK = 16  # below this, a chunk's state causes more memory traffic than its tokens
MAX_CHUNKS = 1024
MAX_SINGLE_PASS_CHUNKS = 16  # if the GPU fits more, a single pass would leave most SMs idle
CPU_CHUNKS = 80  # across all sequences: their states fit in the cache, yet benefit from a second thread
CPU_SINGLE_PASS_SEQUENCES = 16  # with this many, a step's work outweighs its overhead without chunking
CARRY_GROUP_SIZE = 16  # chunks that one thread of `carry_states` keeps in registers
CARRY_GROUPS_PER_PROGRAM = 512
MIN_CARRY_BLOCK = 8


def selective_scan(
    lowering: Lowering, z: torch.Tensor, proj: torch.Tensor, weights: torch.Tensor, order: str, states: int, chunk: int
) -> torch.Tensor:
    """Return y for `z`, `proj` and `weights`, running the scan's passes through `lowering`.

    `order` is the token order, `states` is N, and `chunk` is the chunk length in tokens.
    """
    starts = compute_start_states(lowering, z, proj, weights, order=order, states=states, chunk=chunk)
    (y,) = lowering(scan_outputs, z, proj, weights, starts, order=order, states=states, chunk=chunk)
    return y


def compute_start_states(
    lowering: Lowering, z: torch.Tensor, proj: torch.Tensor, weights: torch.Tensor, order: str, states: int, chunk: int
) -> torch.Tensor | None:
    """Run the first two passes, and return each chunk's initial state, or None if `chunk` covers the sequence."""
    _, length = get_sequence_shape(tuple(z.shape), order)
    if chunk >= length:
        return None
    (summaries,) = lowering(scan_summaries, z, proj, weights, None, order=order, states=states, chunk=chunk)
    (starts,) = lowering(scan_carry, summaries, weights)
    return starts


def compute_chunk_length(shape: tuple[int, ...], order: str, sm_count: int | None, for_cpu: bool = False) -> int:
    """Return the smallest chunk length for which all programs fit on `sm_count` SMs in one wave. z has `shape`.

    If `sm_count` is None, as for the graph of standard ONNX ops, balance the step counts within and across chunks.
    """
    sequence_count, length = get_sequence_shape(shape, order)
    if for_cpu:
        chunk_count = 1 if sequence_count >= CPU_SINGLE_PASS_SEQUENCES else triton.cdiv(CPU_CHUNKS, sequence_count)
        return max(MIN_CHUNK, triton.cdiv(length, chunk_count))
    if sm_count is None:
        tokens_per_sample = math.prod(shape[1:-1])
        chunk_count = triton.cdiv(length, 2 * math.isqrt(tokens_per_sample))
        return triton.cdiv(length, chunk_count)
    warps_per_chunk = sequence_count * max(1, shape[-1] // CHANNELS_PER_WARP)
    resident_chunks = sm_count * WARPS_PER_SM // warps_per_chunk
    chunk_count = min(resident_chunks, length // MIN_CHUNK, MAX_CHUNKS)
    # Chunking scans everything twice, so two chunks are no faster than one.
    return length if chunk_count <= 2 else triton.cdiv(length, chunk_count)


@declare(kernels.scan_chunk, reference.scan_summaries)
def scan_summaries(
    z: TensorSpec, proj: TensorSpec, weights: TensorSpec, starts: None, *, order: str, states: int, chunk: int
) -> Launch:
    """Compute the final state from a zero initial state, and the sum of dt, for every chunk but the last."""
    sequence_count, length = get_sequence_shape(z.shape, order)
    chunk_count = triton.cdiv(length, chunk) - 1
    summaries = create_summaries_spec(sequence_count, chunk_count, states=states, channels=z.width)
    constants = compute_scan_constants(z, proj, weights, order=order, states=states, chunk=chunk)
    return _configure_scan_launch(summaries, weights, constants | {"STORE_Y": False}, chunk_count, sequence_count)


@declare(kernels.carry_states, reference.scan_carry)
def scan_carry(summaries: TensorSpec, weights: TensorSpec) -> Launch:
    """Compute each chunk's initial state from the `summaries` of the preceding chunks.

    The first rows of `weights` are A. Any count of directions and channels is supported.
    """
    sequence_count, summary_count, directions, summary_rows, channels = summaries.shape
    chunk_count = summary_count + 1
    states = summary_rows - 1
    group_count = triton.next_power_of_2(triton.cdiv(chunk_count, CARRY_GROUP_SIZE))
    columns = directions * states * channels
    block = math.gcd(columns, max(MIN_CARRY_BLOCK, CARRY_GROUPS_PER_PROGRAM // group_count))
    return Launch(
        outputs=(TensorSpec((sequence_count, chunk_count, directions, states, channels), torch.float32),),
        grid=(columns // block, sequence_count, 1),
        constants={
            "DIRECTION_COUNT": directions,
            "D": channels,
            "N": states,
            "WEIGHT_ROWS": weights.shape[1],
            "CHUNKS": chunk_count,
            "GROUPS": group_count,
            "GROUP_SIZE": triton.cdiv(chunk_count, group_count),
            "BLOCK": block,
        },
        alternative_configs={"2 warps": LaunchConfig(warps=2), "8 warps": LaunchConfig(warps=8)},
    )


@declare(kernels.scan_chunk, reference.scan_outputs)
def scan_outputs(
    z: TensorSpec,
    proj: TensorSpec,
    weights: TensorSpec,
    starts: TensorSpec | None,
    *,
    order: str,
    states: int,
    chunk: int,
) -> Launch:
    """Compute y from the initial states `starts`. If `starts` is None, one chunk must cover the sequence."""
    sequence_count, length = get_sequence_shape(z.shape, order)
    y = z.with_width(DIRECTIONS.value * z.width)
    constants = compute_scan_constants(z, proj, weights, order=order, states=states, chunk=chunk)
    chunk_count = triton.cdiv(length, chunk)
    launch = _configure_scan_launch(y, weights, constants | {"STORE_Y": True}, chunk_count, sequence_count)
    if starts is None or chunk_count > MAX_SINGLE_PASS_CHUNKS:
        return launch
    first_pass = scan_summaries.specialize_for_specs(z, proj, weights, None, order=order, states=states, chunk=chunk)
    carry = scan_carry.specialize_for_specs(*first_pass.output_specs, weights)
    alternative_configs = {**launch.alternative_configs, **_create_single_pass_configs(launch, length)}
    return replace(launch, alternative_configs=alternative_configs, dependencies=(first_pass.name, carry.name))


def get_sequence_shape(shape: tuple[int, ...], order: str) -> tuple[int, int]:
    """Return the sequence count per direction and the sequence length, for z of `shape` scanned in `order`."""
    outer_axes = 3 if order == "intra" else 1  # (batch, U, V), or the batch alone
    return math.prod(shape[:outer_axes]), math.prod(shape[outer_axes:-1])


def create_summaries_spec(sequence_count: int, chunk_count: int, *, states: int, channels: int) -> TensorSpec:
    """Return the spec of the chunk summaries. Each has `states` rows of state, then one row for the sum of dt."""
    return TensorSpec((sequence_count, chunk_count, DIRECTIONS.value, states + 1, channels), torch.float32)


def compute_scan_constants(
    z: TensorSpec, proj: TensorSpec, weights: TensorSpec, *, order: str, states: int, chunk: int
) -> dict[str, int]:
    """Validate the channel count of `z`, and return the constants shared by the forward and backward kernels."""
    _, views, _, height, width, channels = z.shape
    if channels < CHANNELS_PER_WARP or channels != triton.next_power_of_2(channels):
        padded_channels = max(CHANNELS_PER_WARP, triton.next_power_of_2(channels))
        raise ValueError(
            f"z has {channels} channels, expected a power of two of at least {CHANNELS_PER_WARP}; "
            f"zero-pad z and weights to {padded_channels}"
        )
    layout = ScanLayout.from_weights_shape(weights.shape, states)
    return {
        "U": 1 if order == "intra" else views,  # an intra scan is an inter scan of light fields with one view each
        "H": height,
        "W": width,
        "MACPI": order == "macpi",
        "D": channels,
        "N": states,
        "WEIGHT_ROWS": layout.weight_rows,
        "PROJ_COLUMNS": proj.width // DIRECTIONS.value,
        "B_COLUMN": layout.b_columns.start,
        "C_COLUMN": layout.c_columns.start,
        "CHUNK": chunk,
    }


def _configure_scan_launch(
    output: TensorSpec, weights: TensorSpec, constants: dict[str, int], chunk_count: int, sequence_count: int
) -> Launch:
    layout = ScanLayout.from_weights_shape(weights.shape, constants["N"])
    block = min(weights.width, CHANNELS_PER_PROGRAM)
    program_count = weights.width // block
    # More lanes execute more instructions in total, but raise occupancy: more warps, with fewer registers each.
    # A program keeps its thread count, and computes fewer channels.
    alternative_configs = {
        f"{lane_count} lanes": LaunchConfig(
            grid=(chunk_count, sequence_count, program_count * lane_count),
            constants={"BLOCK": block // lane_count, "LANES": lane_count},
        )
        for lane_count in ALTERNATIVE_LANE_COUNTS
        if layout.supports_lane_count(lane_count)
    }
    return Launch(
        outputs=(output,),
        grid=(chunk_count, sequence_count, program_count),
        constants={
            **constants,
            "R": layout.rank,
            "DT_WEIGHT_ROW": layout.dt_weight_rows.start,
            "DT_BIAS_ROW": layout.dt_bias_row,
            "SKIP_ROW": layout.skip_row,
            "BLOCK": block,
            "LANES": 1,
        },
        warps=block // CHANNELS_PER_WARP,
        alternative_configs=alternative_configs,
    )


def _create_single_pass_configs(launch: Launch, length: int) -> dict[str, LaunchConfig]:
    """Return each configuration of `launch` with a single chunk of `length`: about half the work, on fewer warps."""
    configs = {}
    for name in (DEFAULT_CONFIG, *launch.alternative_configs):
        chunked = launch.with_config(name)
        _, sequence_count, program_count = chunked.grid
        configs["one pass" if name == DEFAULT_CONFIG else f"one pass, {name}"] = LaunchConfig(
            grid=(1, sequence_count, program_count),
            constants={**chunked.constants, "CHUNK": length},
            is_standalone=True,
        )
    return configs
