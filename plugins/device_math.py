"""Elementwise device functions. Each uses at most two special-function (MUFU) instructions, which bound the scan."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LEAKY_SLOPE = tl.constexpr(0.1)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1.0 + tl.exp2(tl.minimum(x * -LOG2_E, 100.0)))  # a division costs five more instructions
    return root * root


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def leaky_relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, x * LEAKY_SLOPE)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Compute max(x, 0) + log1p(exp(-|x|)), with a minimax polynomial for log1p(e) / e: relative error 2e-7."""
    e = tl.exp2(tl.abs(x) * -LOG2_E)
    p = ((e * -0.00853926052 + 0.0440899156) * e - 0.107682273) * e + 0.177452946
    p = (((p * e - 0.244954889) * e + 0.332754862) * e - 0.499974061) * e + 0.999999806
    return tl.maximum(x, 0.0) + p * e


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """Compute the erf GELU as max(x, 0) - |x| Q(|x|), where Q is the standard normal tail probability.

    A minimax polynomial approximates log2(Q). The error is 5e-7.
    """
    t = tl.abs(x)  # the polynomial tends to -inf, so no clamp is needed
    p = ((t * -0.000473309211 + 0.00708455612) * t - 0.0518273788) * t - 0.459992445
    return tl.maximum(x, 0.0) - t * tl.exp2((p * t - 1.15078785) * t - 1.00003762)
