"""Selects the light field among the named arrays of a file."""

from collections.abc import Mapping
from pathlib import Path

from ...errors import InputError
from ...image import check_size

DEFAULT_VARIABLE = "LF"


def select_variable(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> str:
    """Select a key of `shapes`: LF, or else the only array with 4 or more axes, or else the only array."""
    candidates = [name for name, shape in shapes.items() if len(shape) >= 4] or list(shapes)
    names = [DEFAULT_VARIABLE] if DEFAULT_VARIABLE in shapes else candidates
    if len(names) != 1:
        raise InputError(
            f"{path} contains {', '.join(shapes) or 'no array'}; name the light field's variable {DEFAULT_VARIABLE}"
        )
    check_size(shapes[names[0]], path)
    return names[0]
