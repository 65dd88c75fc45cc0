"""Finds a series of files whose names differ only in their numbers, and maps each file to its view and frame.

The numbers are named like array axes: U and V, or N, and T for the frame.
"""

import itertools
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np

from ..errors import InputError
from .axes import check_grid, infer_grid
from .common import LayoutHints

MIN_VIEWS = 4
# Images that are often stored with the views. Only whole words match, so "dispenser" is not a sidecar.
SIDECAR_WORD = re.compile(r"(depth|disp|disparity|mask|normal|thumb|thumbnail|preview|refocus|refocused)(map)?s?")
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
INTEGER, DECIMAL = re.compile(r"(\d+)"), re.compile(r"(\d+(?:\.\d+)?)")
DOTTED_NUMBERS = re.compile(r"\d+(?:\.[-+]?\d+)*")
PUNCTUATION = re.compile(r"[^\w#/]|_")
JPEG_PLENO = re.compile(r"\d{3}_\d{3}\.ppm", re.IGNORECASE)  # the column comes first
TIME_WORDS = ("frame", "frm", "time", "t", "f")
CAMERA_WORDS = ("cam", "camera", "view")
MIN_FRAME_NUMBER_DIGITS = 3

CameraKey = tuple[Decimal, ...]  # (N,) or (U, V)
ViewFiles = list[list[Path]]  # indexed by row, then column


@dataclass(frozen=True)
class Index:
    """One of the numbers that vary across the names of a series."""

    values: list[Decimal]  # one per file
    preceding_word: str
    min_digits: int
    is_in_directory_name: bool


@dataclass(frozen=True)
class Numbering:
    """The view and frame of each file in a series."""

    axes: str
    frames: dict[Decimal, ViewFiles]  # sorted by frame number; one entry if `axes` has no T
    has_frame_directories: bool


def list_visible_entries(directory: Path) -> list[Path]:
    return sorted((path for path in directory.iterdir() if not path.name.startswith(".")), key=os.fspath)


def get_name_pattern(path: Path, directory: Path) -> str:
    """Return the key that `path` shares with its series. Numbers, case, punctuation and suffix are ignored."""
    return PUNCTUATION.sub("", DOTTED_NUMBERS.sub("#", _get_relative_stem(path, directory))).lower()


def find_longest_series(directory: Path, paths: Iterable[Path], min_length: int = MIN_VIEWS) -> list[Path]:
    """Return the longest series among `paths`, or [] if none has `min_length` files. Sidecar files lose a tie."""
    series_by_pattern = defaultdict(list)
    for path in paths:
        series_by_pattern[get_name_pattern(path, directory)].append(path)
    candidates = [series for series in series_by_pattern.values() if len(series) >= min_length]
    if not candidates:
        return []
    length = max(map(len, candidates))
    non_sidecars = [series for series in candidates if not is_sidecar(series[0], directory)]
    longest = [series for series in non_sidecars if len(series) == length]
    # If only a sidecar series has that length, it could also be a scene that is named "mask".
    longest = longest or [series for series in candidates if len(series) == length] + non_sidecars
    if len(longest) > 1:
        first, second = (series[0].relative_to(directory) for series in longest[:2])
        raise InputError(
            f"{directory} has two series of files, like {first} and {second}; move each to its own directory"
        )
    return longest[0]


def parse_numbering(directory: Path, series: Sequence[Path], hints: LayoutHints) -> Numbering:
    """Map each file of `series` to its view and frame. Infer the axes unless `hints` names them."""
    indices = _find_distinguishing_indices(directory, series)
    axes = hints.axis_names or _infer_axes(directory, series[0], indices)
    if len(axes) != len(indices) or sorted(axes.replace("T", "", 1)) not in (["N"], ["U", "V"]):
        raise InputError(
            f"the file names in {directory} have {len(indices)} indices, which --axes {axes} does not match; "
            "use U and V, or N, and T for a frame number"
        )
    index_by_axis = dict(zip(axes, indices, strict=True))
    frame_numbers = index_by_axis["T"].values if "T" in axes else [Decimal(0)] * len(series)
    cameras = zip(*(index_by_axis[name].values for name in "NUV" if name in axes), strict=True)
    files: dict[CameraKey, dict[Decimal, Path]] = defaultdict(dict)
    for path, frame_number, camera in zip(series, frame_numbers, cameras, strict=True):
        files[camera][frame_number] = path
    _check_same_frames(directory, list(files.values()))

    examples = {camera: min(frames.values()).relative_to(directory) for camera, frames in files.items()}
    grid = (_build_grid_from_n if "N" in axes else _build_grid_from_uv)(directory, examples, hints)
    frames = {
        number: [[files[camera][number] for camera in row] for row in grid] for number in sorted(set(frame_numbers))
    }
    return Numbering(axes, frames, has_frame_directories="T" in axes and index_by_axis["T"].is_in_directory_name)


def sort_numerically(directory: Path, series: Sequence[Path]) -> list[Path]:
    keys = zip(*(index.values for index in _find_distinguishing_indices(directory, series)), strict=True)
    return [path for _, path in sorted(zip(keys, series, strict=True))]


def list_file_numbers(directory: Path, series: Sequence[Path]) -> list[Decimal]:
    """Return the sorted numbers of `series`, or [] unless a single number identifies its files."""
    indices = _find_distinguishing_indices(directory, series)
    return sorted(indices[0].values) if len(indices) == 1 else []


def _get_relative_stem(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, without its suffix. `relative_to` is too slow for a long sequence."""
    return "/".join((*path.parts[len(directory.parts) : -1], path.stem))


def is_sidecar(path: Path, directory: Path) -> bool:
    return any(SIDECAR_WORD.fullmatch(word.lower()) for word in WORD.findall(_get_relative_stem(path, directory)))


def _parse_indices(directory: Path, series: Sequence[Path]) -> list[Index]:
    """Return the numbers that vary across the names of `series`, without duplicates."""
    names = [f" {_get_relative_stem(path, directory)}" for path in series]  # the space allows a leading minus sign
    # Dots separate indices in view.1.2, and are decimal points in a pair of coordinates such as 0.5_1.25.
    has_coordinates = any(len(re.findall(r"\d+\.\d+", name)) > 1 for name in names)
    tokens = [INTEGER.split(name) for name in names]  # text, number, text, ...
    if has_coordinates or len(set(map(len, tokens))) > 1:
        tokens = [DECIMAL.split(name) for name in names]
    if len(set(map(len, tokens))) > 1:
        raise InputError(
            f"{directory} has files like {series[0].name} with unequal counts of numbers; use one naming scheme"
        )
    indices: list[Index] = []
    for position in range(1, len(tokens[0]), 2):
        numbers = [name[position] for name in tokens]
        signs = _parse_signs([name[position - 1] for name in tokens])
        values = [sign * Decimal(number) for sign, number in zip(signs, numbers, strict=True)]
        if len(set(values)) > 1 and all(values != index.values for index in indices):
            word = "".join(WORD.findall(tokens[0][position - 1])[-1:]).lower()
            min_digits = min(len(number.partition(".")[0]) for number in numbers)
            indices.append(Index(values, word, min_digits, is_in_directory_name="/" in "".join(tokens[0][position:])))
    return indices


def _parse_signs(prefixes: list[str]) -> list[int]:
    """Return the sign that ends each of `prefixes`. A hyphen that all of them have is a separator, as in img-07."""
    hyphen_counts = [len(prefix) - len(prefix.rstrip("-")) for prefix in prefixes]
    has_other_separator = prefixes[0].rstrip("+-")[-1:] in ("_", ".", " ")
    separator_count = 0 if has_other_separator else min(hyphen_counts)
    return [-1 if count > separator_count else 1 for count in hyphen_counts]


def _find_distinguishing_indices(directory: Path, series: Sequence[Path]) -> list[Index]:
    """Return 1 to 3 adjacent indices that identify each file of `series`. The rest are coordinates or a counter."""
    indices = _parse_indices(directory, series)
    path_by_key: dict[tuple[Decimal, ...], Path] = {}
    for position, path in enumerate(series):
        if (duplicate := path_by_key.setdefault(tuple(index.values[position] for index in indices), path)) != path:
            raise InputError(f"{duplicate} and {path.name} have the same numbers; move one of them elsewhere")

    def is_unique_key(key: list[Index]) -> bool:
        return len(set(zip(*(index.values for index in key), strict=True))) == len(series)

    def rank_key(key: list[Index]) -> tuple[int, int]:
        """Prefer the longest `key` whose Cartesian product is over half populated, then the smallest product."""
        cell_count = math.prod(len(set(index.values)) for index in key)
        return -len(key) if cell_count < 2 * len(series) else 0, cell_count

    candidates = [indices[start : start + length] for length in (1, 2, 3) for start in range(len(indices))]
    if unique_keys := list(filter(is_unique_key, candidates)):
        return min(unique_keys, key=rank_key)
    raise InputError(f"{directory} has too many numbers in names like {series[0].name}; name views like view_01_05.png")


def _infer_axes(directory: Path, example: Path, indices: list[Index]) -> str:
    if len(indices) == 1:
        return "N"
    position = _find_time_axis(indices)
    if position is not None:
        view_axes = "N" if len(indices) == 2 else "UV"
        return view_axes[:position] + "T" + view_axes[position:]
    if len(indices) == 2 and not indices[0].is_in_directory_name:
        return "VU" if JPEG_PLENO.fullmatch(example.name) else "UV"
    choices = "TUV or UVT" if len(indices) == 3 else "TN, NT or UV"
    raise InputError(
        f"in {directory}, the frame number in names like {example.relative_to(directory)} is ambiguous; pass --axes "
        f"{choices}, where T is the frame, U and V are the view's row and column, and N is a row-major view index"
    )


def _find_time_axis(indices: list[Index]) -> int | None:
    """Return the position of the frame number in `indices`, by the first heuristic that selects exactly one."""
    positions = [position for position, index in enumerate(indices) if index.preceding_word not in CAMERA_WORDS]
    in_directory = [index.is_in_directory_name for index in indices]
    digits = [index.min_digits for index in indices]
    selections = [
        [position for position in positions if indices[position].preceding_word in TIME_WORDS],
        # A directory separator divides the frame number from the view indices.
        [position for position in positions if in_directory.count(in_directory[position]) == 1],
        # A frame number is zero-padded to more digits than a camera number.
        [
            position
            for position in positions
            if digits[position] >= max(MIN_FRAME_NUMBER_DIGITS, sorted(digits)[-2] + 1)
        ],
    ]
    return next((selection[0] for selection in selections if len(selection) == 1), None)


def _check_same_frames(directory: Path, cameras: list[dict[Decimal, Path]]) -> None:
    expected = Counter(map(frozenset, cameras)).most_common(1)[0][0]
    errors = []
    for frames in (frames for frames in cameras if frames.keys() != expected):
        number = min(frames.keys() ^ expected)
        example = min(frames.values()).relative_to(directory)
        errors.append(
            f"the camera of {example} has {len(frames)}, {'with' if number in frames else 'without'} frame {number}"
        )
    if errors:
        raise InputError(
            f"the cameras in {directory} have different frames: most have {len(expected)}, but {'; '.join(errors)}; "
            "give every camera the same frame numbers"
        )


def _build_grid_from_uv(directory: Path, views: dict[CameraKey, Path], hints: LayoutHints) -> list[list[CameraKey]]:
    rows, columns = (_fill_first_gap(set(values)) for values in zip(*views, strict=True))
    for row, column in itertools.product(rows, columns):
        if (row, column) not in views:
            example = min(views.values())
            raise InputError(f"{directory} is missing view {row}, {column} among files like {example}; add it")
    check_grid((len(rows), len(columns)), directory, hints)
    return [[(row, column) for column in columns] for row in rows]


def _build_grid_from_n(directory: Path, views: dict[CameraKey, Path], hints: LayoutHints) -> list[list[CameraKey]]:
    """Arrange `views` in row-major order. They may be a regular subset of a larger grid, like its center or corners."""
    numbers = sorted(number for (number,) in views)
    source = f"{directory} ({views[min(views)]} to {views[max(views)]})"
    gaps = set(_fill_first_gap(set(numbers))).difference(numbers)
    gap_error = InputError(
        f"{source} is missing number {min(gaps, default='')}; add it, or name views like view_01_05.png"
    )
    try:
        rows, columns = infer_grid(len(numbers), source, hints)
    except InputError as error:
        raise (gap_error if gaps else error) from None
    grid = np.array(numbers).reshape(rows, columns)
    if gaps and any(len(set(np.diff(grid, axis=axis).flat)) > 1 for axis in (0, 1)):
        raise gap_error
    return [[(number,) for number in row] for row in grid]


def _fill_first_gap(numbers: set[Decimal]) -> list[Decimal]:
    """Return the sorted `numbers`, with the first value added that even spacing requires and they lack."""
    ordered = sorted(numbers)
    steps = [later - earlier for earlier, later in itertools.pairwise(ordered)]
    gaps = [number + min(steps) for number, step in zip(ordered, steps, strict=False) if 2 * step > 3 * min(steps)]
    return sorted(ordered + gaps[:1])
