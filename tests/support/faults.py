"""Injects the most likely selective scan bugs into a lowering."""

import torch


def swap_scan_directions(lower):
    """Wrap `lower` so that, in inter layers, directions 0 and 1 scan in each other's order."""
    swap, order = [1, 0, 2, 3], None

    def lower_with_fault(op, *tensors, **options):
        nonlocal order
        order = options.get("order", order)
        if order != "inter" or not op.name.startswith("scan"):
            return lower(op, *tensors, **options)
        if op.name == "scan_carry":
            return lower(op, tensors[0], tensors[1][swap])
        z, proj, weights, starts = tensors
        return lower(op, z, proj.unflatten(-1, (4, -1))[..., swap, :].flatten(-2), weights[swap], starts, **options)

    return lower_with_fault


def drop_scan_carry(lower):
    """Wrap `lower` so that every chunk of a scan starts from a zero state."""

    def lower_with_fault(op, *tensors, **options):
        outputs = lower(op, *tensors, **options)
        return (torch.zeros_like(outputs[0]),) if op.name == "scan_carry" else outputs

    return lower_with_fault


SCAN_FAULTS = [swap_scan_directions, drop_scan_carry]
