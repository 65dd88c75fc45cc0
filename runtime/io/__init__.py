"""Light-field file I/O. The entry points are in `reader` and `writer`; `formats` maps suffixes to codecs."""

from .reader import read_lightfield
from .writer import write_lightfield

__all__ = ["read_lightfield", "write_lightfield"]
