"""The selective scan of any Mamba network, with `mamba_ssm`'s interface. `docs/selective_scan.md` is its manual."""

from .block import Mamba
from .function import selective_scan_fn, use_lowering
from .substitutes import substitute_mamba_imports

__all__ = ["Mamba", "selective_scan_fn", "substitute_mamba_imports", "use_lowering"]
