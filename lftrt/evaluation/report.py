"""A self-contained HTML report of an output's errors against its reference."""

import base64
import heapq
import io
import itertools
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from calibration.record import Calibration
from runtime.io.atomic_write import FileMarker, OutputWriter

from ..previews import to_pil_image

FILE_MARKER = FileMarker("report")
WORST_PATCH_COUNT = 4
PATCH_SIZE = 24  # pixels
DISPLAY_WIDTH, DISPLAY_PATCH_SIZE, DISPLAY_EPI_ROW_HEIGHT = 300, 144, 8  # CSS pixels
STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse; margin: .6em 0 } td, th { padding: .25em .8em; text-align: right }
td:first-child, th:first-child { text-align: left } th { border-bottom: 1px solid #aaa }
figure { display: inline-block; margin: 0 .6em .6em 0; vertical-align: top } figcaption { color: #666; font-size: 13px }
img { image-rendering: pixelated; display: block }
h2 { border-top: 1px solid #ddd; padding-top: 1em; overflow-wrap: anywhere }
"""


class Report:
    def __init__(self, path: Path, writer: OutputWriter, *, title: str, subtitle: str, expected_name: str) -> None:
        """Start a report, and raise immediately if `writer` is not allowed to write `path`."""
        writer.check_file(path, FILE_MARKER.is_in)
        self._path = path
        self._writer = writer
        self._head = f"<title>{escape(title)}</title><h1>{escape(title)}</h1><p>{escape(subtitle)}</p>"
        self._expected_name = expected_name
        self._tables: list[str] = []
        self._sections: list[str] = []

    def add_table(self, heading: str, rows: Sequence[Sequence[str]], notes: Iterable[str] = ()) -> None:
        """Add the table `rows`, with its header row first, above the sections."""
        self._tables += [f"<h3>{escape(heading)}</h3>{_render_table(rows)}", *(f"<p>{escape(note)}" for note in notes)]

    def add_calibration(self, calibration: Calibration | None, name: str = "") -> None:
        """Add a section with the INT8 sensitivities in `calibration`, if any, of the bundle `name`."""
        if calibration and calibration.layers:
            heading = f"{name}: sensitivity to INT8" if name else "Sensitivity to INT8"
            self._sections += [f"<h2>{escape(heading)}</h2>", _render_sensitivity_table(calibration)]

    def add_section(
        self, name: str, output: np.ndarray, expected: np.ndarray, view_psnrs: np.ndarray, border: int = 0
    ) -> None:
        """Add a section `name` that compares the luma light fields `output` and `expected`.

        Both have had `border` pixels cropped. `view_psnrs` has each view's PSNR, or NaN for an input view.
        """
        output = np.nan_to_num(output, nan=1, posinf=1, neginf=0)
        error = np.abs(output - expected)
        row, column = np.unravel_index(np.nanargmin(view_psnrs), view_psnrs.shape)
        error_range = max(float(np.percentile(error[row, column], 99.9)), 1e-9)
        view_count, _, height, width = output.shape

        def render_comparison(region: tuple, size: tuple[int, int]) -> str:
            error_map = ImageOps.colorize(to_pil_image(error[region] / error_range), "black", "#ffee88", "#c03020")
            figures = (
                _render_figure(to_pil_image(output[region]), "engine", size),
                _render_figure(to_pil_image(expected[region]), self._expected_name, size),
                _render_figure(error_map, f"error, 0 to {error_range * 255:.2g}/255", size),
            )
            return f"<div>{''.join(figures)}</div>"

        epi_size = DISPLAY_WIDTH, DISPLAY_EPI_ROW_HEIGHT * view_count
        self._sections += [
            f"<h2>{escape(name)}</h2><h3>PSNR of each view, dB</h3>{_render_heat_map(view_psnrs)}",
            f"<h3>The worst view: row {row + 1}, column {column + 1}</h3>",
            render_comparison(np.s_[row, column], (DISPLAY_WIDTH, DISPLAY_WIDTH * height // width)),
            "<h3>EPI slices through it, across and down</h3>",
            render_comparison(np.s_[row, :, height // 2], epi_size),
            render_comparison(np.s_[:, column, :, width // 2], epi_size),
            "<h3>Its worst patches</h3>",
        ]
        for rows, columns in _find_worst_patches(error[row, column]):
            self._sections += [
                f"<p>At row {border + rows.start}, column {border + columns.start}</p>",
                render_comparison((row, column, rows, columns), (DISPLAY_PATCH_SIZE, DISPLAY_PATCH_SIZE)),
            ]

    def write(self, summary: Sequence[Sequence[str]] = (), calibration: Calibration | None = None) -> None:
        """Write the page, with the table `summary` (header row first) and the INT8 sensitivities in `calibration`."""
        preamble = f"<!doctype html><meta charset=utf-8><!-- {FILE_MARKER.text} --><style>{STYLE}</style>"
        self.add_calibration(calibration)
        fragments = [preamble, self._head, _render_table(summary), *self._tables, *self._sections]
        with self._writer.stage_output(self._path, FILE_MARKER.is_in) as staged_path:
            staged_path.write_text("\n".join(fragments), "utf-8", "replace")


def _find_worst_patches(error: np.ndarray) -> list[tuple[slice, slice]]:
    patch_size = min(PATCH_SIZE, *error.shape)
    origins = itertools.product(*(range(0, size - patch_size + 1, patch_size) for size in error.shape))
    patches = [np.s_[top : top + patch_size, left : left + patch_size] for top, left in origins]
    return heapq.nlargest(WORST_PATCH_COUNT, patches, key=lambda patch: np.square(error[patch]).mean())


def _render_sensitivity_table(calibration: Calibration) -> str:
    rows = [("convolution", "dB against FP32, alone in INT8", "multiply-adds", "range", "built as")]
    for name, layer in sorted(calibration.layers.items(), key=lambda item: item[1].parity):
        precision = "INT8" if layer.int8 else "FP16"
        rows.append((name, f"{layer.parity:.1f}", f"{layer.share:.1%}", layer.range_method, precision))
    return _render_table(rows)


def _render_table(rows: Sequence[Iterable[str]]) -> str:
    tagged_rows = (("td" if index else "th", row) for index, row in enumerate(rows))
    lines = ("".join(f"<{tag}>{escape(text)}</{tag}>" for text in row) for tag, row in tagged_rows)
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _render_heat_map(psnrs: np.ndarray) -> str:
    min_psnr = np.nanmin(psnrs)
    psnr_range = max(1.0, np.nanmax(psnrs) - min_psnr)

    def render_cell(value: float) -> str:
        if np.isnan(value):
            return "<td>given</td>"
        return f"<td style='background: hsl({10 + 120 * (value - min_psnr) / psnr_range:.0f} 65% 78%)'>{value:.1f}</td>"

    return "<table>" + "".join(f"<tr>{''.join(map(render_cell, row))}</tr>" for row in psnrs) + "</table>"


def _render_figure(image: Image.Image, caption: str, size: tuple[int, int]) -> str:
    image.save(png := io.BytesIO(), "PNG")
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    image_tag = f"<img src='{source}' width={size[0]} height={size[1]} alt='{escape(caption)}'>"
    return f"<figure>{image_tag}<figcaption>{escape(caption)}</figcaption></figure>"
