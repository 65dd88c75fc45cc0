"""`lftrt evaluate`: the quality of bundles against ground truth, beside their cost."""

import json
import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from runtime.errors import InputError
from runtime.io.atomic_write import OutputWriter
from runtime.manifest import EXPORT_FILE, MANIFEST_FILE

from ..build.workflows import load_bundle_calibration
from ..evaluation.report import Report
from ..inputs import find_scenes, list_bundle_files, list_scene_files
from .arguments import add_bundle_argument, add_engine_options, add_read_options, get_engine_options, get_read_options
from .output import add_report_options, print_table

log = logging.getLogger("lftrt")


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] BUNDLE [BUNDLE ...] SCENE [SCENE ...]"
    add_bundle_argument(parser)
    add = parser.add_argument
    add("paths", type=Path, nargs="+", metavar="SCENE", help="light fields, .h5 files, or directories of them")
    add("--paper-tiling", action="store_true", help="evaluate the raw network output, tiled as in its paper")
    add("--min-psnr", type=float, metavar="DB", help="fail if a mean PSNR is lower (default: the baseline's)")
    add("--csv", type=Path, metavar="FILE", help="also write the comparison as CSV")
    add("--latex", type=Path, metavar="FILE", help="also write it as LaTeX tables")
    add_report_options(parser)
    add_engine_options(parser)
    add_read_options(parser)


def main(arguments: Namespace) -> int:
    from ..evaluation.comparison import create_comparison_tables, format_csv, format_latex
    from ..evaluation.evaluator import Evaluator

    bundles = _name_bundles([arguments.bundle, *filter(_is_bundle, arguments.paths)])
    read_options = get_read_options(arguments)
    scene_paths = find_scenes([path for path in arguments.paths if not _is_bundle(path)], read_options)
    if not scene_paths:
        raise InputError("every argument is a bundle; add the scenes to evaluate them on")
    evaluators = [
        Evaluator(name, bundle, get_engine_options(arguments), read_options, paper_tiling=arguments.paper_tiling)
        for name, bundle in bundles.items()
    ]
    input_files = [file for bundle in bundles.values() for file in list_bundle_files(bundle)]
    writer = OutputWriter([*input_files, *list_scene_files(scene_paths)], overwrite=arguments.overwrite)
    _check_outputs(arguments, writer)
    report = None
    if arguments.html:
        subtitle = "; ".join(evaluator.description for evaluator in evaluators)
        report = Report(arguments.html, writer, title="Evaluation", subtitle=subtitle, expected_name="ground truth")

    evaluations, summaries = [], []
    for evaluator in evaluators:
        log.info("%s", evaluator.description)
        evaluations.append(evaluation := evaluator.evaluate_scenes(scene_paths, report))
        mean = evaluation.results.mean
        min_psnr = mean.baseline_psnr if arguments.min_psnr is None else arguments.min_psnr
        summaries.append({"passed": (passed := mean.psnr >= min_psnr)} | evaluation.to_json())
        if not arguments.json:
            if len(evaluators) > 1:
                print(evaluation.name)
            print_table(evaluation.results.to_table())
            print(flush=True)
        if not passed:
            message = "lftrt: %s: the mean PSNR is %.3f dB, below the minimum of %.3f dB"
            log.error(message, evaluation.name, mean.psnr, min_psnr)

    tables = create_comparison_tables(evaluations)
    passed = all(summary["passed"] for summary in summaries)
    if arguments.json:
        print(json.dumps(summaries[0] if len(summaries) == 1 else {"passed": passed, "bundles": summaries}, indent=2))
    else:
        for table in tables:
            print(table.title)
            print_table(table.to_cells())
            print(*table.notes, sep="\n", end="\n" if table is tables[-1] else "\n\n")
    for path, format_tables in ((arguments.csv, format_csv), (arguments.latex, format_latex)):
        if path:
            with writer.stage_output(path) as staged_path:
                staged_path.write_bytes(format_tables(tables).encode(errors="backslashreplace"))
    if report:
        for table in tables:
            report.add_table(table.title, table.to_cells(), table.notes)
        for evaluator, evaluation in zip(evaluators, evaluations, strict=True):
            report.add_table(evaluation.name, evaluation.results.to_table())
            report.add_calibration(load_bundle_calibration(evaluator.bundle_directory), evaluation.name)
        report.write()
    return int(not passed)


def _is_bundle(path: Path) -> bool:
    """Return whether `path` is a bundle or an export, even a corrupt one. A dataset may have a manifest.json too."""
    records = (path / MANIFEST_FILE, path / EXPORT_FILE)
    return any(file.is_file() and b'"weights_sha256"' in file.read_bytes() for file in records)


def _name_bundles(bundles: list[Path]) -> dict[str, Path]:
    """Key `bundles` by their directories' names, or if those collide, by their paths."""
    names = [bundle.absolute().name for bundle in bundles]
    return {name if names.count(name) == 1 else str(path): path for name, path in zip(names, bundles, strict=True)}


def _check_outputs(arguments: Namespace, writer: OutputWriter) -> None:
    paths = [path.resolve() for path in (arguments.csv, arguments.latex, arguments.html) if path]
    if len(set(paths)) < len(paths):
        raise InputError("--csv, --latex and --html must name different files")
    for path in filter(None, (arguments.csv, arguments.latex)):
        writer.check_file(path)
