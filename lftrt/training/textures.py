"""The textures and masks of the synthetic training scenes: photographs, drawings and procedural patterns."""

from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from export.scenes import (
    CANVAS_SIZE,
    TEXTURE_SIZE,
    create_canvas,
    downsample_canvas,
    generate_mask,
    generate_texture,
    sample_power_law_radii,
)
from runtime import InputError
from runtime.image import to_float
from runtime.io.directory import read_image
from runtime.io.formats import FileKind, get_file_kind

# Public-domain and CC0 images that scikit-image's wheel includes.
PHOTOGRAPH_NAMES = "astronaut brick camera chelsea coffee coins grass gravel immunohistochemistry rocket text"
DRAWING_COUNT, TEXTURE_COUNT, LEAF_COUNT = 24, 120, 2500
CROPS_PER_PHOTOGRAPH, MAX_CROP_COUNT = 8, 2000  # of the user's photographs; the maximum takes 1.2 GB
MIN_PHOTOGRAPH_SIZE, REDUCED_PHOTOGRAPH_SIZE = 64, 2 * TEXTURE_SIZE  # pixels on the shorter side


def generate_textures_and_masks(seed: int) -> tuple[Tensor, Tensor]:
    """Return zero-mean gray textures and alpha masks, each [count, 1, TEXTURE_SIZE, TEXTURE_SIZE].

    The textures have natural-image statistics: sharp edges at every scale, smooth shading and fine grain.
    """
    rng = np.random.default_rng(seed)
    drawings = [generate_texture(rng).mean(0).numpy() for _ in range(DRAWING_COUNT)]
    masks = [generate_mask(rng)[0].numpy() for _ in range(DRAWING_COUNT)]
    photographs = [np.atleast_3d(getattr(skimage.data, name)()) for name in PHOTOGRAPH_NAMES.split()]
    textures = []
    for index in range(TEXTURE_COUNT):
        texture = _crop_photograph(photographs[index % len(photographs)], rng)
        if index % 5 >= 3:  # a procedural pattern, with a photograph's grain
            pattern = drawings[index % DRAWING_COUNT] if index % 5 == 3 else _generate_dead_leaves(rng)
            texture = pattern + rng.uniform(0, 0.35) * texture + rng.uniform(0, 0.15) * _generate_fractal_noise(rng)
        textures.append(texture - texture.mean())
    masks += [_generate_thin_occluders(rng) for _ in range(DRAWING_COUNT // 2)]
    return torch.tensor(np.array(textures, np.float32))[:, None], torch.tensor(np.array(masks, np.float32))[:, None]


def read_photograph_textures(directory: Path, seed: int) -> Tensor:
    """Return zero-mean crops of the images in `directory` and below, [count, 1, TEXTURE_SIZE, TEXTURE_SIZE]."""
    files = (path for path in sorted(directory.rglob("*")) if path.is_file() and not path.name.startswith("."))
    paths = [path for path in files if get_file_kind(path) is FileKind.IMAGE]
    if not 0 < len(paths) <= MAX_CROP_COUNT:
        raise InputError(
            f"--textures must be a directory of 1 to {MAX_CROP_COUNT} images, but {directory} has {len(paths)}"
        )
    rng = np.random.default_rng(seed)
    crops = []
    for path in tqdm(paths, "textures", unit="image", leave=False, disable=None):
        photograph = _read_photograph(path)
        crop_count = min(CROPS_PER_PHOTOGRAPH, MAX_CROP_COUNT // len(paths))
        crops += [_crop_photograph(photograph, rng).copy() for _ in range(crop_count)]
    textures = torch.tensor(np.array(crops, np.float32))[:, None]
    return textures - textures.mean((2, 3), keepdim=True)


def _read_photograph(path: Path) -> np.ndarray:
    """Return the image at `path` as (H, W, C) from 0 to 255, downsampled if it is much larger than a texture."""
    pixels = np.atleast_3d(read_image(path).pixels)
    height, width = pixels.shape[:2]
    if pixels.ndim != 3 or min(height, width) < MIN_PHOTOGRAPH_SIZE:
        minimum = f"{MIN_PHOTOGRAPH_SIZE}x{MIN_PHOTOGRAPH_SIZE}"
        raise InputError(f"{path} has shape {pixels.shape}; a texture must be one image of at least {minimum} pixels")
    factor = max(1, min(height, width) // REDUCED_PHOTOGRAPH_SIZE)
    channels = (Image.fromarray(to_float(channel) * 255).reduce(factor) for channel in np.moveaxis(pixels, 2, 0))
    return np.stack([np.asarray(channel) for channel in channels], 2)


def _crop_photograph(photograph: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Crop a texture from one channel of `photograph`.

    Half are downsampled first, which restores the pixel-scale detail that the lens and JPEG compression removed.
    """
    image = Image.fromarray(photograph[..., rng.integers(photograph.shape[2])].astype(np.float32) / 255)
    if rng.random() < 0.5:
        image = ImageOps.scale(image, rng.uniform(0.45, 0.8))
    channel = np.asarray(image).clip(0, 1) ** rng.uniform(0.7, 1.4)
    channel = np.pad(channel, [(0, max(0, TEXTURE_SIZE - size)) for size in channel.shape], "reflect")
    top, left = (rng.integers(size - TEXTURE_SIZE + 1) for size in channel.shape)
    return channel[top : top + TEXTURE_SIZE, left : left + TEXTURE_SIZE]


def _generate_dead_leaves(rng: np.random.Generator) -> np.ndarray:
    """Return a dead-leaves pattern: overlapping shapes with power-law sizes."""
    canvas, draw = create_canvas("L", 128)
    for radius in sample_power_law_radii(rng.uniform(3, 10), 0.003, LEAF_COUNT, rng):
        x, y = rng.uniform(0, CANVAS_SIZE, 2).tolist()
        gray = min(max(int(rng.normal(128, 50)), 0), 255)
        half_height = radius * rng.uniform(0.2, 1)
        box = x - radius, y - half_height, x + radius, y + half_height
        (draw.ellipse if rng.random() < 0.6 else draw.rectangle)(box, gray)
    return downsample_canvas(canvas) / 255


def _generate_thin_occluders(rng: np.random.Generator) -> np.ndarray:
    """Return a mask of thin bars and small discs, which occlude a point in only some views."""
    canvas, draw = create_canvas("L")
    for x, y in rng.uniform(0, CANVAS_SIZE, (rng.integers(15, 60), 2)).tolist():
        if rng.random() < 0.6:
            dx, dy = rng.normal(0, 120, 2).tolist()
            draw.line((x - dx, y - dy, x + dx, y + dy), 255, int(3 + 20 * rng.random() ** 2))
        else:
            draw.circle((x, y), rng.uniform(6, 40), 255)
    return downsample_canvas(canvas) / 255


def _generate_fractal_noise(rng: np.random.Generator) -> np.ndarray:
    """Return noise with a power-law spectrum and a standard deviation of 1."""
    frequency = np.hypot(np.fft.fftfreq(TEXTURE_SIZE)[:, None], np.fft.rfftfreq(TEXTURE_SIZE)) + 4 / TEXTURE_SIZE
    white_spectrum = np.fft.rfft2(rng.normal(size=(TEXTURE_SIZE, TEXTURE_SIZE)))
    noise = np.fft.irfft2(white_spectrum / frequency ** rng.uniform(1.2, 2.2))
    return noise / noise.std()
