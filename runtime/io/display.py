"""Display metadata: how a viewer shows a file's pixels. It is carried from a run's input to its output."""

import functools
import io
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

ColorSpace = tuple[int, int]  # the primaries and the transfer function, as ITU-T H.273 code points

UNSPECIFIED = 2
SRGB, DISPLAY_P3, LINEAR_SRGB = (1, 13), (12, 13), (1, 8)
# Viewers show these like an untagged image: BT.709's and BT.601's primaries, and the SDR transfer functions.
STANDARD_PRIMARIES, STANDARD_TRANSFERS = (1, UNSPECIFIED, 5, 6), (1, UNSPECIFIED, 4, 6, 13, 14, 15)
# An ICC profile is identified by the sRGB values to which it maps `PROBE_COLORS`.
PROBE_COLORS = [(128, 128, 128), (190, 90, 90), (110, 190, 110), (90, 90, 190)]
PROBE_RESULTS = {SRGB: PROBE_COLORS, DISPLAY_P3: [(128, 128, 128), (204, 83, 87), (78, 192, 100), (90, 90, 197)]}
PROBE_TOLERANCE = 3
# For each EXIF orientation: whether a viewer transposes the pixels, and then its step along rows and along columns.
ORIENTATIONS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
MAX_ASPECT_DENOMINATOR = 100
BASE_DPI = 72


@dataclass(frozen=True)
class DisplayMetadata:
    orientation: int = 1  # a key of `ORIENTATIONS`
    pixel_aspect: Fraction = Fraction(1)  # a stored pixel's width over its height
    # The color description, in descending order of precedence.
    primaries: int = UNSPECIFIED
    transfer: int = UNSPECIFIED
    icc_profile: bytes = b""
    gamma: float | None = None  # PNG's encoding exponent, unless it is the usual 1 / 2.2

    @property
    def has_code_points(self) -> bool:
        return (self.primaries, self.transfer) != (UNSPECIFIED, UNSPECIFIED)

    @property
    def color_space(self) -> ColorSpace | None:
        """The code points of the color description, or None if it has no equivalent ones."""
        if self.has_code_points or not (self.icc_profile or self.gamma):
            return self.primaries, self.transfer
        if self.icc_profile:
            return _identify_profile(self.icc_profile)
        return LINEAR_SRGB if self.gamma == 1 else None

    @property
    def has_standard_color(self) -> bool:
        primaries, transfer = self.color_space or (None, None)
        return primaries in STANDARD_PRIMARIES and transfer in STANDARD_TRANSFERS

    @property
    def dpi(self) -> tuple[int, int]:
        """The horizontal and vertical resolution by which image formats express `pixel_aspect`."""
        aspect = self.pixel_aspect.limit_denominator(MAX_ASPECT_DENOMINATOR)
        factor = -(-BASE_DPI // aspect.denominator)
        return factor * aspect.denominator, factor * aspect.numerator

    def list_differences(self, other: "DisplayMetadata") -> dict[str, tuple[object, object]]:
        """Map each property by which this and `other` display differently to its two values."""
        first, second = (
            {
                "orientation": display.orientation,
                "pixel aspect": display.pixel_aspect,
                "color space": "sRGB" if display.has_standard_color else display.color_space or "custom",
            }
            for display in (self, other)
        )
        return {name: (first[name], second[name]) for name in first if first[name] != second[name]}

    def apply_orientation(self, lightfield: np.ndarray, as_mosaic: bool) -> tuple[np.ndarray, "DisplayMetadata"]:
        """Return `lightfield` with upright views, and its metadata. With `as_mosaic`, the grid is rotated too."""
        is_transposed, row_step, column_step = ORIENTATIONS[self.orientation]
        for axis in (0, 2) if as_mosaic else (2,):
            lightfield = lightfield.swapaxes(axis, axis + 1) if is_transposed else lightfield
            lightfield = lightfield[(slice(None),) * axis + np.s_[::row_step, ::column_step]]
        pixel_aspect = 1 / self.pixel_aspect if is_transposed else self.pixel_aspect
        return lightfield, replace(self, orientation=1, pixel_aspect=pixel_aspect)


NO_METADATA = DisplayMetadata()


def parse_orientation(tag: object) -> int:
    """Return the EXIF orientation `tag`, or 1 if it is invalid, as viewers do. Some cameras write 0."""
    return int(tag) if isinstance(tag, int) and tag in ORIENTATIONS else 1


def compute_pixel_aspect(horizontal_resolution: float, vertical_resolution: float) -> Fraction:
    """Return the pixel aspect of an image with these pixels per unit. It is 1 if they are missing or implausible."""
    if not 0 < horizontal_resolution / 10 <= vertical_resolution <= horizontal_resolution * 10:
        return Fraction(1)
    return Fraction(float(vertical_resolution / horizontal_resolution)).limit_denominator(MAX_ASPECT_DENOMINATOR)


@functools.lru_cache(maxsize=32)
def _identify_profile(icc_profile: bytes) -> ColorSpace | None:
    from PIL import Image, ImageCms  # deferred, since arrays are read without Pillow

    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        probe = Image.fromarray(np.array([PROBE_COLORS], np.uint8))
        is_gray = profile.profile.xcolor_space.strip() == "GRAY"
        probe = probe.crop((0, 0, 1, 1)).convert("L") if is_gray else probe
        colors = np.array(ImageCms.profileToProfile(probe, profile, ImageCms.createProfile("sRGB"), outputMode="RGB"))[
            0
        ]
    except (OSError, ImageCms.PyCMSError):  # viewers ignore an invalid profile
        return SRGB
    errors = {space: np.abs(colors - np.array(result[: len(colors)])).max() for space, result in PROBE_RESULTS.items()}
    return next((space for space, error in errors.items() if error <= PROBE_TOLERANCE), None)
