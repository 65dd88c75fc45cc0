"""The layout of the scan's packed operands. N is the state count, and R is the rank of the dt projection."""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl

DIRECTIONS = tl.constexpr(4)  # row-major, transposed, and the reverse of each
VECTOR_WIDTH = tl.constexpr(4)  # values that a thread reads from `proj` in one load


@dataclass(frozen=True)
class ScanLayout:
    states: int
    rank: int

    @classmethod
    def from_weights_shape(cls, weights_shape: tuple[int, ...], states: int) -> ScanLayout:
        rows_without_rank = cls(states, rank=0).weight_rows
        return cls(states, rank=weights_shape[1] - rows_without_rank)

    def supports_lane_count(self, lane_count: int) -> bool:
        """Return whether `lane_count` threads can share the states: each lane's B and C must be aligned vectors."""
        return bool(self.rank % VECTOR_WIDTH.value == 0 and self.states % (lane_count * VECTOR_WIDTH.value) == 0)

    # The rows of one direction in `weights`, [direction, row, D].

    @property
    def a_rows(self) -> slice:
        return slice(0, self.states)

    @property
    def dt_weight_rows(self) -> slice:
        return slice(self.states, self.states + self.rank)

    @property
    def dt_bias_row(self) -> int:
        return self.states + self.rank

    @property
    def skip_row(self) -> int:
        return self.dt_bias_row + 1

    @property
    def weight_rows(self) -> int:
        return self.skip_row + 1

    # The columns of one direction in a token's `proj`.

    @property
    def r_columns(self) -> slice:
        return slice(0, self.rank)

    @property
    def b_columns(self) -> slice:
        return slice(self.rank, self.rank + self.states)

    @property
    def c_columns(self) -> slice:
        return slice(self.rank + self.states, self.rank + 2 * self.states)

    @property
    def proj_columns(self) -> int:
        """The column count, zero-padded to a multiple of `VECTOR_WIDTH`."""
        return int(VECTOR_WIDTH.value * triton.cdiv(self.c_columns.stop, VECTOR_WIDTH.value))
