"""Imported from the repository's root."""

import torch


@torch.jit.script
def build_local_mask(length):
    mask = torch.full((length, length), -torch.inf)
    for row in range(length):
        for column in range(max(row - 2, 0), min(row + 3, length)):
            mask[row, column] = 0
    return mask
