"""Pairs the frames of a rig's videos by their timestamps."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from runtime.errors import InputError

MAX_SKEW_FRACTION = Fraction(1, 3)  # of the frame interval, between the timestamps of one moment
MIN_REPORTED_SKEW = Fraction(1, 1000)  # seconds; the precision of Matroska's timestamps
MAX_RELATIVE_START = 1  # seconds; a later first timestamp is not relative to the start of its own file


@dataclass(frozen=True)
class Moment:
    timestamp: Fraction  # of the earliest camera, in seconds
    skew: Fraction  # from the earliest to the latest camera
    frame_indices: list[int | None]  # into each camera's video; None if the camera has no frame at this moment

    @property
    def is_complete(self) -> bool:
        return None not in self.frame_indices


def pair_frames(timestamps: Sequence[Sequence[Fraction]], frame_rate: Fraction | None) -> list[Moment]:
    """Group the frames of all cameras into moments. `timestamps` has a sorted list for each camera."""
    # A dropped frame only lengthens an interval, so a low quantile is the true one.
    intervals = sorted(later - earlier for times in timestamps for earlier, later in itertools.pairwise(times))
    nominal_interval = 1 / (frame_rate or Fraction(1))
    typical_interval = min(intervals[len(intervals) // 10], nominal_interval) if intervals else nominal_interval

    moments, positions = [], [0] * len(timestamps)
    while any(upcoming := [times[index : index + 2] for times, index in zip(timestamps, positions, strict=True)]):
        start = min(times[0] for times in upcoming if times)
        interval = min([typical_interval, *(times[1] - times[0] for times in upcoming if len(times) == 2)])
        limit = start + MAX_SKEW_FRACTION * interval
        present = {camera: times[0] for camera, times in enumerate(upcoming) if times and times[0] <= limit}
        indices = [index if camera in present else None for camera, index in enumerate(positions)]
        moments.append(Moment(start, max(present.values()) - start, indices))
        for camera in present:
            positions[camera] += 1
    return moments


def validate_moments(moments: Sequence[Moment], paths: Sequence[Path], source: Path) -> None:
    """Raise unless the timestamps of the videos at `paths`, from which `moments` come, appear to share a clock."""
    times = [
        [moment.timestamp for moment in moments if moment.frame_indices[camera] is not None]
        for camera in range(len(paths))
    ]
    shortest, longest = (select(range(len(paths)), key=lambda camera: times[camera][-1]) for select in (min, max))
    intervals = " and ".join(
        f"{paths[camera].name} has {len(times[camera])} frames from {float(times[camera][0]):.3f} to "
        f"{float(times[camera][-1]):.3f} s"
        for camera in (shortest, longest)
    )
    if not any(moment.is_complete for moment in moments):
        raise InputError(
            f"the videos in {source} have no timestamp in common: {intervals}; synchronize the cameras, "
            "or trim the videos to the same interval and restart their timestamps"
        )
    # Cameras that were started separately each count from 0, which only their different lengths reveal.
    may_have_own_clocks = moments[0].is_complete and moments[0].timestamp < MAX_RELATIVE_START
    surplus_count = sum(time > times[shortest][-1] for time in times[longest])
    if may_have_own_clocks and surplus_count > 1 and len(times[shortest]) != len(times[longest]):
        raise InputError(
            f"the videos in {source} may not have started together: {intervals}; trim them to the same interval"
        )


def describe_moments(moments: Sequence[Moment], paths: Sequence[Path]) -> list[str]:
    """Return a notice for each of the videos at `paths` that lacks some of `moments`, and for unequal timestamps."""
    names_by_ranges: dict[str, list[str]] = {}
    for camera, path in enumerate(paths):
        ranges = []
        missing = [number for number, moment in enumerate(moments) if moment.frame_indices[camera] is None]
        for _, group in itertools.groupby(enumerate(missing), lambda item: item[1] - item[0]):  # consecutive numbers
            first, *rest = (number for _, number in group)
            ranges.append(f"{first}{f' to {rest[-1]}' if rest else ''} ({float(moments[first].timestamp):.3f} s)")
        if ranges:
            names_by_ranges.setdefault(", ".join(ranges), []).append(path.name)
    notices = [f"skipped frames {ranges}, missing from {', '.join(names)}" for ranges, names in names_by_ranges.items()]
    if (skew := max(moment.skew for moment in moments)) > MIN_REPORTED_SKEW:
        notices.append(f"the cameras' timestamps within a frame differ by up to {1000 * float(skew):.1f} ms")
    return notices
