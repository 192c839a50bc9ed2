"""Turns results into tables and a chart: `python -m benchmarks.report --help`."""

import argparse
import re
from pathlib import Path

import rich.box
import rich.table

from benchmarks import chart
from benchmarks.result import Result, Table, load

_TARGETS = {"copy": "{:.0%} of copy", "speedup": "{:g}x XLA", "seconds": "{:g} s"}


def _cells(row: Result) -> dict[str, str]:
    """A row's figures, by the heading of their column."""
    cells = {}
    for name, time in row.microseconds.items():
        if row.target.kind == "seconds":
            cells[f"{name}, s"] = f"{time / 1e6:.2f}"
        else:
            cells[f"{name}, µs"] = f"{time:.1f}" if time < 100 else f"{time:.0f}"
    if row.speedup is not None:
        cells["speedup"] = f"{row.speedup:.2f}x" + (" (XLA)" if row.custom_calls == 0 else "")
    if row.of_copy is not None:
        cells["of copy"] = f"{row.of_copy:.0%}"
    cells |= {f"{name}, MiB": f"{size / 2**20:.0f}" for name, size in row.peak_bytes.items()}
    cells["target"] = _TARGETS[row.target.kind].format(row.target.value)
    cells["met"] = "failed" if row.error else "yes" if row.met else "no"
    return cells


def _grid(table: Table) -> list[list[str]]:
    """The headings, then the rows."""
    rows = [{"case": row.name} | _cells(row) for row in table.results]
    headings = list(dict.fromkeys(h for row in sorted(rows, key=len, reverse=True) for h in row))
    return [headings, *([row.get(heading, "") for heading in headings] for row in rows)]


def line(row: Result, with_kernels: bool) -> str:
    if row.error:
        return f"{row.name}: {row.error}"
    figures = "  ".join(f"{heading}: {cell}" for heading, cell in _cells(row).items())
    launches = "".join(f"\n    {time:9.1f} µs  {name[:80]}" for name, time in row.kernels)
    return f"{row.name:52}  {figures}{launches if with_kernels else ''}"


def terminal(table: Table) -> rich.table.Table:
    (first, *headings), *rows = _grid(table)
    columns = [rich.table.Column(heading, justify="right") for heading in headings]
    drawn = rich.table.Table(
        first, *columns, title=table.title, caption=table.machine, box=rich.box.SIMPLE_HEAD
    )
    for cells, row in zip(rows, table.results, strict=True):
        drawn.add_row(*cells, style=None if row.met else "red")
    return drawn


def markdown(name: str, table: Table) -> str:
    headings, *rows = _grid(table)
    rule = ["---", *["---:"] * (len(headings) - 1)]
    lines = "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rule, *rows))
    return f"`python -m benchmarks {name}` on {table.machine}:\n\n{lines}\n"


def update(page: str, tables: dict[str, Table]) -> str:
    """`page` with each table put between `<!-- benchmark NAME -->` and `<!-- end -->`."""
    for name, table in tables.items():
        between = re.search(rf"<!-- benchmark {name} -->\n(.*?)<!-- end -->", page, re.DOTALL)
        if between:
            page = page[: between.start(1)] + markdown(name, table) + page[between.end(1) :]
    return page


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report")
    parser.add_argument("files", nargs="+", type=Path, help="JSON files; a later one's suites win")
    parser.add_argument("--page", type=Path, help="a Markdown file whose tables to replace")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the headline speedups in")
    options = parser.parse_args()
    tables = {name: table for path in options.files for name, table in load(path).items()}
    if options.page:
        options.page.write_text(update(options.page.read_text(), tables))
    else:
        for name, table in tables.items():
            print(f"## {table.title}\n\n{markdown(name, table)}")
    if options.chart:
        options.chart.write_text(chart.draw(tables))


if __name__ == "__main__":
    main()
