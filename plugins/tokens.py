"""Device functions for a block of channels-last tokens, and block sizes that fit a plugin's shared memory.

A block is a matrix with one row for each of BLOCK tokens. A column tile is BLOCK_N adjacent columns of a block or of a
weight matrix.
"""

import torch
import triton
import triton.language as tl

from .adapter.op import LaunchConfig

MAX_BLOCK_N = 64
WEIGHT_TILE_BYTES = 16 * 1024
MIN_MATMUL_SIZE = 16  # the smallest matrix dimension of a Tensor Core matmul
# For sm_90, ptxas gives the kernels that offer this up to 158 registers. An SM then holds three blocks and not four, so
# a tile needs a second wave. The limit spills on sm_8x, so it is not the default.
REGISTER_LIMIT_CONFIGS = {"128 registers": LaunchConfig(max_registers=128)}


def get_tokens_per_block(dtype: torch.dtype) -> int:
    """Return BLOCK for `dtype`. FP32 matmuls run on the FMA units, whose operands need far more registers."""
    return 64 if dtype == torch.float16 else 32


def compute_block_constants(channels: int, dtype: torch.dtype) -> dict[str, int]:
    """Return BLOCK and BLOCK_N for matmuls with a `dtype` weight matrix of `channels` rows."""
    block_n = min(MAX_BLOCK_N, channels, WEIGHT_TILE_BYTES // (channels * dtype.itemsize))
    return {"BLOCK": get_tokens_per_block(dtype), "BLOCK_N": block_n}


def create_block_configs(token_count: int, block: int) -> dict[str, LaunchConfig]:
    """Return alternative launch configurations for a kernel with one program per `block` of `token_count` tokens.

    A larger block loads the weights less often.
    """

    def create_config(block: int, warps: int) -> LaunchConfig:
        return LaunchConfig(warps=warps, grid=(triton.cdiv(token_count, block), 1, 1), constants={"BLOCK": block})

    return {"double block": create_config(2 * block, warps=8), "half block": create_config(block // 2, warps=2)}


@triton.jit
def compute_block_tokens(TOKENS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Return this program's token indices as a column vector.

    A partial last block is clamped to the last token, so loads and stores need no mask.
    """
    # The modulo is a no-op that proves to the compiler that indices are non-negative, which makes division cheaper.
    token = tl.program_id(0) % (2**31 // BLOCK) * BLOCK + tl.arange(0, BLOCK)[:, None]
    if TOKENS % BLOCK != 0:
        token = tl.minimum(token, TOKENS - 1)
    return token


@triton.jit
def make_column_indices(start: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Return `COUNT` consecutive indices from `start` as a row vector."""
    return start + tl.arange(0, COUNT)[None, :]


@triton.jit
def project(
    x: tl.tensor, weight_ptr: tl.tensor, row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, accumulator: tl.tensor
) -> tl.tensor:
    """Return accumulator + x @ weight[row : row + x.shape[1], column], for a row-major weight of `WIDTH` columns."""
    weight = tl.load(weight_ptr + (row + tl.arange(0, x.shape[1])[:, None]) * WIDTH + column)
    accumulator = tl.broadcast_to(accumulator, [x.shape[0], column.shape[1]])
    return tl.dot(x.to(weight.dtype), weight, accumulator, input_precision="ieee")
