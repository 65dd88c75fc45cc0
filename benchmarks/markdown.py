"""Markdown tables, for the manual and for bug reports."""

from collections.abc import Mapping, Sequence

Rows = Sequence[Mapping[str, object]]  # each maps column headings to cells


def format_markdown_table(rows: Rows) -> str:
    headings = list(rows[0])
    lines = [headings, ["---"] * len(headings), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(_escape_cell, cells))} |" for cells in lines)


def print_markdown(title: str, rows: Rows) -> None:
    print(f"\n{title}\n\n{format_markdown_table(rows)}", flush=True)


def _escape_cell(value: object) -> str:
    return str(value).replace("|", r"\|")
