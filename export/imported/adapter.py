"""Gives a user's module the tensors of a reference network: it converts the layouts, and selects the outputs."""

import contextlib
import copy
import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import einops
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path

from runtime.errors import InputError
from runtime.geometry import Geometry

from ..models.network import Network, Shapes
from ..models.source import LAYOUTS, MAX_SCALE, CallingConvention, parse_layout
from ..parity import compute_psnr
from .user_code import run_user_code

log = logging.getLogger("lftrt")

GRAPH_LAYOUT = "b u v h w"
MAX_DEFICIT_DB = 3.0  # below interpolation; a trained network that is called correctly is above it


def create_geometry(convention: CallingConvention) -> Geometry:
    views = convention.input_views
    return Geometry(views, convention.output_views or views, convention.scale or 1)


class ModuleAdapter(Network):
    def __init__(
        self,
        module: nn.Module,
        convention: CallingConvention,
        activate: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        """`activate` returns the context in which `module` runs."""
        super().__init__()
        self.module = module
        self.convention = convention
        self._activate = activate
        # BasicLFSR passes the view counts as a second argument.
        parameters = list(inspect.signature(module.forward).parameters.values())[1:2]
        self._takes_info = any(
            "info" in item.name or (item.default is item.empty and item.kind is item.POSITIONAL_OR_KEYWORD)
            for item in parameters
        )

    @property
    def geometry(self) -> Geometry:  # type: ignore[override]
        return create_geometry(self.convention)

    def get_graph_shapes(self, batch: int, height: int, width: int) -> tuple[Shapes, Shapes]:
        inputs, outputs = super().get_graph_shapes(batch, height, width)
        if self.convention.disparity_key is not None:
            outputs["disparity"] = [batch, height, width]
        return inputs, outputs

    def infer_scale(self, height: int, width: int) -> None:
        """Set the scale to the largest with which an output for one tile has the expected shape."""
        outputs = self._call_module(torch.zeros(self.get_graph_shapes(1, height, width)[0]["luma"]))
        for scale in range(MAX_SCALE, 0, -1):
            shape = self._get_output_shape(1, height * scale, width * scale)
            if any(output.shape == shape for output in outputs.values()):
                self.convention = replace(self.convention, scale=scale)
                return

    def forward(self, luma: Tensor) -> tuple[Tensor, ...]:
        batch, *_, height, width = luma.shape
        geometry, convention = self.geometry, self.convention
        outputs = self._call_module(luma)
        shape = self._get_output_shape(batch, height * geometry.scale, width * geometry.scale)
        candidates = [key for key, output in outputs.items() if output.shape == shape]
        keys = [key for key in candidates if convention.output_key in (None, key)]
        if len(keys) > 1:
            raise InputError(f"the outputs {', '.join(keys)} all have the result's shape; choose one with --output-key")
        if not keys:
            raise InputError(
                f"for a {height}x{width} tile, the network returns {_describe_outputs(outputs)}; expected "
                f"{list(shape)}, which is '{self._output_layout}' with {geometry.views_out}x{geometry.views_out} views "
                f"at {geometry.scale}x. Check --scale, --output-views, --output-layout and --output-key"
            )
        views = {"u": geometry.views_out, "v": geometry.views_out}
        result = einops.rearrange(outputs[keys[0]], f"{self._output_layout} -> {GRAPH_LAYOUT}", **views).float()
        if convention.disparity_key is None:
            return (result,)
        disparity = outputs.get(convention.disparity_key)
        if disparity is None or disparity.shape not in ((batch, height, width), (batch, 1, height, width)):
            raise InputError(
                f"--disparity-key {convention.disparity_key} must name an output of shape {[batch, 1, height, width]}, "
                f"and the network returns {_describe_outputs(outputs)}"
            )
        return result, disparity.reshape(batch, height, width).float()

    def check_quality(self, inputs: Mapping[str, np.ndarray], luma_out: np.ndarray, ground_truth: np.ndarray) -> None:
        """Report an output for the first tile of `inputs` that is far worse than interpolation.

        Both mosaic layouts have the same shape, so only the result shows which the network takes.
        """
        luma = inputs["luma"][:1]
        baseline_psnr = compute_psnr(self.geometry.interpolate_baseline(luma[0]), ground_truth)
        psnr = compute_psnr(luma_out[0], ground_truth)
        if psnr >= baseline_psnr - MAX_DEFICIT_DB:
            return
        summary = f"on a synthetic scene, the network scores {psnr:.1f} dB, and interpolation {baseline_psnr:.1f} dB"
        mosaics = [name for name in ("mosaic", "macropixel") if self.convention.layout in (None, LAYOUTS["mosaic"])]
        for layout in mosaics if self.convention.output_layout is None else []:
            for output_layout in mosaics[layout == "mosaic" :]:
                alternative = copy.copy(self)
                alternative.convention = replace(self.convention, layout=layout, output_layout=output_layout)
                alternative_psnr = compute_psnr(alternative.run({"luma": luma})["luma_out"][0], ground_truth)
                if alternative_psnr >= max(baseline_psnr, psnr + 2 * MAX_DEFICIT_DB) - MAX_DEFICIT_DB:
                    raise InputError(
                        f"{summary}; add --layout {layout} --output-layout {output_layout}, with which it scores "
                        f"{alternative_psnr:.1f} dB"
                    )
        log.warning(
            "Warning: %s. Check that its weights are trained, that it takes luma in [0, 1], and --layout", summary
        )

    @property
    def _input_layout(self) -> str:
        return parse_layout(self.convention.layout or "mosaic")

    @property
    def _output_layout(self) -> str:
        return parse_layout(self.convention.output_layout or self._input_layout)

    def _get_output_shape(self, batch: int, height: int, width: int) -> torch.Size:
        views = self.geometry.views_out
        placeholder = np.broadcast_to(np.False_, (batch, views, views, height, width))
        return torch.Size(einops.rearrange(placeholder, f"{GRAPH_LAYOUT} -> {self._output_layout}").shape)

    def _call_module(self, luma: Tensor) -> dict[str, Tensor]:
        """Return the module's output tensors for `luma`, each by its index or key."""
        x = einops.rearrange(luma, f"{GRAPH_LAYOUT} -> {self._input_layout}").contiguous()
        info = [[self.geometry.views_in, self.geometry.views_out]] if self._takes_info else []
        with self._activate(), run_user_code(f"running the network on an input of shape {list(x.shape)}"):
            leaves, _ = tree_flatten_with_path(self.module(x, *info))
        return {
            ".".join(str(entry).strip("[].'") for entry in path) or "0": leaf
            for path, leaf in leaves
            if isinstance(leaf, Tensor)
        }


def _describe_outputs(outputs: Mapping[str, Tensor]) -> str:
    return ", ".join(f"{key}: {list(output.shape)}" for key, output in outputs.items()) or "no tensor"
