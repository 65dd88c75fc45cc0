"""Names in the comparison tables stay text."""

import csv
import io
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lftrt.evaluation.comparison import BundleEvaluation, create_comparison_tables, format_csv, format_latex
from lftrt.evaluation.cost import NetworkCost
from lftrt.evaluation.metrics import EvaluationResults, SceneMetrics
from runtime.geometry import Geometry

LATEX_NAMES = ["[a]_b & 5% $x^2$", r"*\input{x}#1~", "a--b<c>|\"`''\n\x1b\udce8é"]


def create_tables(*names, datasets=("HCI_new",)):
    cost = NetworkCost(1_088_448, 37_691_392_000, 1.5, [32, 32], [32, 32], 1, "fp16", "tensorrt 11.5", "NVIDIA H100")
    scenes = {
        Path(dataset, "a.h5"): SceneMetrics(30.0 + index, 0.9, 27.0, 0.8, 0, 0)
        for index, dataset in enumerate(datasets)
    }
    results = EvaluationResults(scenes, has_border=False)
    return create_comparison_tables([BundleEvaluation(name, name, Geometry(5, 5, 4), results, cost) for name in names])


def test_table_has_dataset_columns_and_their_mean():
    (table,) = create_tables("ours", datasets=["EPFL", "HCI_new"])
    assert table.to_cells() == [
        ["network", "parameters (M)", "FLOPs (G)", "latency (ms)", "EPFL", "HCI_new", "mean of 2"],
        ["bicubic", "-", "-", "-", *["27.000 / 0.8000"] * 3],
        ["ours", "1.088", "37.69", "1.50", "30.000 / 0.9000", "31.000 / 0.9000", "30.500 / 0.9000"],
    ]
    assert "ours: tensorrt 11.5 in fp16 on NVIDIA H100" in table.notes[1]


@given(st.text("=+-@ \t\r\n\",;'aé", min_size=1, max_size=5))
@example('=HYPERLINK("x","y")')
def test_csv_names_round_trip_and_are_not_formulas(name):
    header, _, record = csv.reader(io.StringIO(format_csv(create_tables(name, datasets=["=set"])), newline=""))
    assert len(record) == len(header) and record[0] == record[2] and record[0] in (name, f"'{name}")
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in header + record)
    assert record[0] == name or not name.startswith("a")


def test_latex_escapes_names():
    source = format_latex(create_tables(*LATEX_NAMES))
    assert r"{[}a]\_b \& 5\% \$x\textasciicircum{}2\$ & 1.088" in source and r"& HCI\_new \\" in source
    assert r"{*}\textbackslash{}input\{x\}\#1\textasciitilde{} & 1.088" in source
    assert "a-{}-b" in source and all(line.isprintable() for line in source.split("\n"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(tmp_path):
    source = format_latex(create_tables(*LATEX_NAMES, datasets="abcde"))
    preamble = r"\documentclass{article}\usepackage{graphicx}"
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}{source}\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, stdin=subprocess.DEVNULL, check=True)
    assert b"Overfull" not in (tmp_path / "paper.log").read_bytes()
