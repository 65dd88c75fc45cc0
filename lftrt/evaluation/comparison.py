"""Tables that compare bundles, as text, CSV and LaTeX. Only bundles of the same task share a table."""

import csv
import io
import re
import string
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from runtime.geometry import Geometry

from .cost import NetworkCost
from .metrics import EvaluationResults, SceneMetrics, average_metrics

COST_COLUMNS = {  # a field of NetworkCost: (heading, unit, format spec)
    "parameters": ("parameters (M)", 1e6, ".3f"),
    "flops": ("FLOPs (G)", 1e9, ".2f"),
    "latency_ms": ("latency (ms)", 1, ".2f"),
}
CSV_COST_FIELDS = (*COST_COLUMNS, "input_size", "tile", "batch", "precision", "backend", "device")
FORMULA_PATTERN = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # full-width signs too
LATEX_ESCAPES = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # after a row's \\, this and * would be its argument
    "*": "{*}",
}
LATEX_TABLE = string.Template(r"""\begin{table}
\centering\footnotesize
\caption{$caption}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\begin{tabular}{$alignment}
\hline
$header
\hline
$rows
\hline
\end{tabular}}
\par\smallskip\raggedright
$notes
\end{table}
""")

Quality = tuple[float, float]  # PSNR and SSIM


@dataclass(frozen=True)
class BundleEvaluation:
    name: str
    weights: str
    task: Geometry
    results: EvaluationResults
    cost: NetworkCost

    def to_json(self) -> dict[str, Any]:
        identity = {"name": self.name, "weights": self.weights, "task": describe_task(self.task)}
        return identity | asdict(self.cost) | self.results.to_json()


@dataclass(frozen=True)
class ComparisonRow:
    name: str
    weights: str | None  # this and `cost` are None for the interpolation baseline
    cost: NetworkCost | None
    quality: dict[str, Quality]  # by dataset


@dataclass(frozen=True)
class ComparisonTable:
    """The baseline of `task`, then its bundles in the order given."""

    task: Geometry
    rows: list[ComparisonRow]

    @property
    def title(self) -> str:
        return f"{describe_task(self.task)}: luma PSNR (dB) / SSIM"

    @property
    def notes(self) -> list[str]:
        """The input that the costs refer to, and each bundle's backend and device."""
        costs = [(row.name, row.cost) for row in self.rows if row.cost]
        shape = "x".join(map(str, (self.task.views_in, self.task.views_in, *costs[0][1].input_size)))
        return [f"FLOPs (multiply-adds) and latency are per {shape} input."] + [
            f"{', '.join(name for name, cost in costs if cost.conditions == conditions)}: {conditions}."
            for conditions in dict.fromkeys(cost.conditions for _, cost in costs)
        ]

    def to_cells(self) -> list[list[str]]:
        """Return the formatted cells, with the header row first."""
        cells = [["network", *(heading for heading, *_ in COST_COLUMNS.values()), *self.rows[0].quality]]
        for row in self.rows:
            costs = [(getattr(row.cost, field, None), unit, spec) for field, (_, unit, spec) in COST_COLUMNS.items()]
            cost_cells = ["-" if value is None else format(value / unit, spec) for value, unit, spec in costs]
            cells.append([row.name, *cost_cells, *(f"{psnr:.3f} / {ssim:.4f}" for psnr, ssim in row.quality.values())])
        return cells


def describe_task(task: Geometry) -> str:
    views = f"{task.views_in}x{task.views_in}" + (f" to {task.views_out}x{task.views_out}" if task.is_angular else "")
    return f"{views} views" if task.scale == 1 else f"{task.scale}x on {views} views"


def create_comparison_tables(evaluations: Sequence[BundleEvaluation]) -> list[ComparisonTable]:
    """Return a table for each task in `evaluations`, which must all be of the same scenes."""
    tables: dict[Geometry, ComparisonTable] = {}
    for evaluation in evaluations:
        task, columns = evaluation.task, _get_dataset_columns(evaluation.results)
        if task not in tables:
            baseline = {name: (metrics.baseline_psnr, metrics.baseline_ssim) for name, metrics in columns.items()}
            baseline_name = "bilinear blend" if task.is_angular else "bicubic"
            tables[task] = ComparisonTable(task, [ComparisonRow(baseline_name, None, None, baseline)])
        quality = {name: (metrics.psnr, metrics.ssim) for name, metrics in columns.items()}
        tables[task].rows.append(ComparisonRow(evaluation.name, evaluation.weights, evaluation.cost, quality))
    return list(tables.values())


def format_csv(tables: Sequence[ComparisonTable]) -> str:
    """Return a record for each row of `tables`, with its task and unrounded values."""
    quality_fields = [f"{name} {metric}" for name in tables[0].rows[0].quality for metric in ("psnr", "ssim")]
    records: list[list[Any]] = [["name", "task", "weights", *quality_fields, *CSV_COST_FIELDS]]
    for table in tables:
        for row in table.rows:
            quality = [value for pair in row.quality.values() for value in pair]
            costs = [getattr(row.cost, field, None) for field in CSV_COST_FIELDS]
            costs = ["x".join(map(str, value)) if isinstance(value, list) else value for value in costs]
            records.append([row.name, describe_task(table.task), row.weights, *quality, *costs])
    # Quotes keep a name in one cell where a spreadsheet splits at semicolons.
    writer = csv.writer(output := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_escape_formula, record) for record in records)
    return output.getvalue()


def format_latex(tables: Sequence[ComparisonTable]) -> str:
    """Return a `table` environment for each of `tables`, shrunk to the line width if it is wider."""
    sources = [r"% Needs \usepackage{graphicx}"]
    for table in tables:
        cells = table.to_cells()
        header, *rows = (" & ".join(map(_escape_latex, row)) + r" \\" for row in cells)
        fields = {
            "caption": _escape_latex(table.title),
            "alignment": "l" + "r" * (len(cells[0]) - 1),
            "header": header,
            "rows": "\n".join(rows),
            "notes": "\\par\n".join(map(_escape_latex, table.notes)),
        }
        sources.append(LATEX_TABLE.substitute(fields))
    return "\n".join(sources)


def _get_dataset_columns(results: EvaluationResults) -> dict[str, SceneMetrics]:
    """Return each dataset's mean, and if there are several, their mean, as in the papers' tables."""
    means = results.dataset_means
    if len(means) == 1:
        return means
    return means | {f"mean of {len(means)}": average_metrics(means.values())}


def _escape_formula(value: object) -> object:
    """Prefix text that a spreadsheet would evaluate with an apostrophe."""
    return f"'{value}" if isinstance(value, str) and FORMULA_PATTERN.match(value) else value


def _escape_latex(text: str) -> str:
    printable = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    escaped = "".join(LATEX_ESCAPES.get(character, character) for character in printable)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # these pairs are ligatures
