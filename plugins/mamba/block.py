"""The Mamba block and its fused function, with the interfaces of `mamba_ssm` and `causal_conv1d`."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .function import selective_scan_fn


class Mamba(nn.Module):
    """A Mamba-1 block with the constructor, attributes and state-dict keys of `mamba_ssm.Mamba`.

    It maps [batch, length, d_model] to the same shape. `use_fast_path` has no effect.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if dt_init not in ("random", "constant"):
            raise ValueError(f"dt_init must be 'random' or 'constant', got {dt_init!r}")
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.use_fast_path, self.layer_idx = use_fast_path, layer_idx
        self.d_inner = width = int(expand * d_model)
        self.dt_rank = rank = math.ceil(d_model / 16) if dt_rank == "auto" else int(dt_rank)
        self.activation, self.act = "silu", nn.SiLU()

        placement = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, 2 * width, bias, **placement)
        self.conv1d = nn.Conv1d(width, width, d_conv, padding=d_conv - 1, groups=width, bias=conv_bias, **placement)
        self.x_proj = nn.Linear(width, rank + 2 * d_state, bias=False, **placement)
        self.dt_proj = nn.Linear(rank, width, **placement)
        self.A_log = nn.Parameter(torch.arange(1.0, d_state + 1, device=device).log().repeat(width, 1))
        self.D = nn.Parameter(torch.ones(width, device=device))
        self.out_proj = nn.Linear(width, d_model, bias, **placement)

        bound = dt_scale / math.sqrt(rank)
        nn.init.uniform_(self.dt_proj.weight, -bound if dt_init == "random" else bound, bound)
        initial_dt = torch.empty(width).uniform_(math.log(dt_min), math.log(dt_max)).exp().clamp(min=dt_init_floor)
        with torch.no_grad():
            self.dt_proj.bias.copy_(initial_dt.expm1().log())  # the inverse of softplus
        # Initializers and optimizers written for `mamba_ssm` read these flags.
        self.dt_proj.bias._no_reinit = self.A_log._no_weight_decay = self.D._no_weight_decay = True  # type: ignore[attr-defined]

    def forward(self, hidden_states: Tensor, inference_params: None = None) -> Tensor:
        if inference_params is not None:
            raise NotImplementedError("Mamba does not support inference_params (token-by-token decoding); pass None")
        return mamba_inner_fn(
            self.in_proj(hidden_states).mT,
            self.conv1d.weight,
            self.conv1d.bias,
            self.x_proj.weight,
            self.dt_proj.weight,
            self.out_proj.weight,
            self.out_proj.bias,
            A=-self.A_log.float().exp(),
            D=self.D,
            delta_bias=self.dt_proj.bias,
        )


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
) -> Tensor:
    """Compute a Mamba block after its input projection `xz`, [batch, 2 * channels, length].

    `B` and `C` default to projections of the convolution's output. Return [batch, length, output channels].
    """
    x, z = xz.chunk(2, 1)
    x = causal_conv1d_fn(x, conv1d_weight.squeeze(1), conv1d_bias, activation="silu")
    low_rank_delta, b, c = (x_proj_weight @ x).split([delta_proj_weight.shape[1], A.shape[1], A.shape[1]], 1)
    if B is None:
        B = b if B_proj_bias is None else b + B_proj_bias[:, None]
    if C is None:
        C = c if C_proj_bias is None else c + C_proj_bias[:, None]
    y = selective_scan_fn(x, delta_proj_weight @ low_rank_delta, A, B, C, D, z, delta_bias, delta_softplus)
    return F.linear(y.mT, out_proj_weight, out_proj_bias)


def causal_conv1d_fn(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None) -> Tensor:
    """Convolve each channel of `x`, [batch, channels, length], causally with its row of `weight`."""
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f"activation must be None, 'silu' or 'swish', got {activation!r}")
    bias = None if bias is None else bias.to(x.dtype)
    y = F.conv1d(F.pad(x, (weight.shape[1] - 1, 0)), weight[:, None].to(x.dtype), bias, groups=len(weight))
    return F.silu(y) if activation else y
