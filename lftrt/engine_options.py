"""The `Engine` options that all commands share."""

from dataclasses import dataclass
from pathlib import Path

from runtime import Engine, Rig


@dataclass(frozen=True)
class EngineOptions:
    device: int = 0
    threads: int | None = None
    bits: int | None = None
    check_disparity: bool = True

    def open_engine(self, bundle: Path, rig: Rig | None = None) -> Engine:
        """Open `bundle`, with disparity estimated per frame, since a command's frames may be unrelated scenes.

        The view order is validated by `ReadOptions` instead of the engine.
        """
        return Engine(
            bundle,
            self.device,
            threads=self.threads,
            bits=self.bits,
            check_view_order=False,
            check_disparity=self.check_disparity,
            unrelated_frames=True,
            rig=rig,
        )
