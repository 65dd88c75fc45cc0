"""The arguments that `lftrt engine`, `export` and `rebuild` share."""

import ast
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from calibration.options import RANGE_METHODS, CalibrationOptions
from export.builders import BUILD_STRATEGIES, BUILDERS
from export.models import MODELS
from export.models.source import LAYOUTS, CallingConvention, ModelSource, parse_model_source
from runtime.manifest import PRECISIONS

from ..build.calibration_data import CalibrationData
from ..build.config import AUTO_BACKEND, BuildOptions
from ..build.workflows import OverwritePolicy
from .arguments import add_overwrite_option, add_read_options, get_read_options, parse_size

BACKEND_CHOICES = (AUTO_BACKEND, *BUILDERS)
PLUGIN_CHOICES = tuple(dict.fromkeys(strategy.plugins for strategy in BUILD_STRATEGIES))


def add_build_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help=f"{', '.join(MODELS)}; or your own FILE.py[:FACTORY], which is executed, or FILE.onnx",
    )
    add("-o", "--output", type=Path, required=True, metavar="BUNDLE")
    weights_help = "a checkpoint, or for L2FMamba `small` (default: the starter weights)"
    add("--weights", type=Path, metavar="FILE", help=weights_help)
    add_weights_key_option(parser)
    add("--precision", choices=PRECISIONS, help="default: fp16 on a GPU, fp32 on a CPU")
    add("--backend", choices=BACKEND_CHOICES, default=AUTO_BACKEND, help="default: the fastest that works")
    add("--plugins", choices=PLUGIN_CHOICES, help="how TensorRT gets the kernels (default: the fastest that works)")
    add("--tile", type=parse_size, metavar="N|HxW", help="input pixels per run (default: the model's)")
    add("--batch", type=int, metavar="N", help="tiles per run (default: the fewest that occupy the GPU; 1 on a CPU)")
    add("--frame", type=parse_size, metavar="N|HxW", help="choose the tile and the batch for views of this size")
    memory_help = "the engine's memory limit for --frame (default: 3 on a GPU; on a CPU 8, or half of the RAM if less)"
    add("--memory", dest="memory_gb", type=float, metavar="GB", help=memory_help)
    calibration_help = "light fields, directories of them, or a calibration.json"
    add("--calib", dest="calibration_paths", type=Path, nargs="+", default=[], metavar="PATH", help=calibration_help)
    budget_help = "the maximum PSNR loss from INT8 (default: %(default)s)"
    add("--budget", type=float, default=CalibrationOptions.budget, metavar="DB", help=budget_help)
    method_help = "the INT8 calibration method (default: the best for each layer)"
    add(
        "--ranges",
        dest="calibration_method",
        choices=RANGE_METHODS,
        default=CalibrationOptions.range_method,
        help=method_help,
    )
    add("--no-replace", action="store_true", help="fail if BUNDLE holds a different engine")
    add_overwrite_option(parser)
    _add_convention_options(parser)
    add_read_options(parser)


def _add_convention_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("your own network (the defaults are BasicLFSR's)").add_argument
    add("--scale", type=int, metavar="N", help="its spatial upsampling factor")
    input_help = "it takes NxN views (default: %(default)s)"
    add("--input-views", type=int, default=CallingConvention.input_views, metavar="N", help=input_help)
    add("--output-views", type=int, metavar="N", help="it returns NxN views (default: as many as it takes)")
    add("--layout", help=f"of its tensors: {', '.join(LAYOUTS)}, or a pattern such as 'b u v h w' (default: mosaic)")
    add("--output-layout", metavar="LAYOUT", help="of its output, if that differs")
    add("--output-key", metavar="KEY", help="the index or key of the light field, among several outputs")
    add("--disparity-key", metavar="KEY", help="that of the central view's disparity, in pixels per output view")
    add(
        "--argument",
        dest="factory_arguments",
        type=_parse_factory_argument,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help="parameters of the factory, or attributes of its `args`",
    )


def _parse_factory_argument(text: str) -> tuple[str, object]:
    """Split `text` into a name and a value, which is a Python literal or else a string."""
    name, separator, value = text.partition("=")
    if not (separator and name.isidentifier()):
        raise ArgumentTypeError(f"expected NAME=VALUE, such as channels=64, got '{text}'")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name, value


def get_model_source(arguments: Namespace) -> ModelSource:
    convention = CallingConvention(
        scale=arguments.scale,
        input_views=arguments.input_views,
        output_views=arguments.output_views,
        layout=arguments.layout,
        output_layout=arguments.output_layout,
        output_key=arguments.output_key,
        disparity_key=arguments.disparity_key,
        arguments=dict(arguments.factory_arguments),
    )
    return parse_model_source(arguments.model, convention)


def add_weights_key_option(parser: ArgumentParser) -> None:
    key_help = "which of the checkpoint's sets of weights to load (default: the EMA weights, if it has them)"
    parser.add_argument("--weights-key", metavar="KEY", help=key_help)


def get_build_options(arguments: Namespace) -> BuildOptions:
    return BuildOptions(
        backend=arguments.backend,
        precision=arguments.precision,
        plugins=arguments.plugins,
        tile=arguments.tile,
        batch=arguments.batch,
        frame=arguments.frame,
        memory_gb=arguments.memory_gb,
        weights_key=arguments.weights_key,
    )


def get_calibration_options(arguments: Namespace) -> CalibrationOptions:
    return _get_calibration_data(arguments).create_options(arguments.budget, arguments.calibration_method)


def get_overwrite_policy(arguments: Namespace) -> OverwritePolicy:
    inputs = _get_calibration_data(arguments).list_inputs()
    return OverwritePolicy(replace_bundle=not arguments.no_replace, overwrite=arguments.overwrite, inputs=inputs)


def _get_calibration_data(arguments: Namespace) -> CalibrationData:
    return CalibrationData(arguments.calibration_paths, get_read_options(arguments))
