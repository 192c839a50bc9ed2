"""Turns results into tables and a chart: `python -m benchmarks.report --help`."""

import argparse
import re
import statistics
from pathlib import Path

import rich.box
import rich.table

from benchmarks import chart
from benchmarks.result import PLAIN, Result, Table, load

_SLOWER = 0.97  # a speedup below this is a loss, and not noise
_WORST_SHOWN = 10


def _cells(row: Result) -> dict[str, str]:
    """Returns a row's figures, by the heading of their column."""
    if row.error:
        return {"speedup": "failed"}
    if row.speedup is None:  # first calls, which have no rival
        return {f"{name}, s": f"{time / 1e6:.2f}" for name, time in row.microseconds.items()}
    cells = {
        f"{name}, µs": f"{time:.1f}" if time < 100 else f"{time:.0f}"
        for name, time in row.microseconds.items()
    }
    cells["speedup"] = f"{row.speedup:.2f}x" + (" (XLA)" if row.custom_calls == 0 else "")
    cells["over"] = str(row.best_rival)
    if row.of_copy is not None:
        cells["of copy"] = f"{row.of_copy:.0%}"
    return cells | {f"{name}, MiB": f"{size / 2**20:.0f}" for name, size in row.peak_bytes.items()}


def _shown(table: Table) -> list[Result]:
    """Returns all the rows or, of random cases, the worst."""
    if not table.sampled:
        return table.results
    return sorted(table.results, key=lambda row: row.speedup or 0)[:_WORST_SHOWN]


def _grid(results: list[Result]) -> list[list[str]]:
    """Returns the headings, then the rows."""
    rows = [_cells(row) for row in results]
    found = dict.fromkeys(h for row in sorted(rows, key=len, reverse=True) for h in row)
    if all(row.best_rival in (PLAIN, None) for row in results):
        found.pop("over", None)
    headings = sorted(found, key=lambda heading: not heading.endswith("µs"))
    body = (
        [row.name, *(cells.get(heading, "") for heading in headings)]
        for row, cells in zip(results, rows, strict=True)
    )
    return [["case", *headings], *body]


def summary(table: Table) -> str:
    """Sums up a table of random cases."""
    timed = [row for row in table.results if row.speedup]
    speedups = [row.speedup for row in timed if row.speedup]
    failed = len(table.results) - len(timed)
    text = f"{len(table.results)} cases" + (f", of which {failed} failed" if failed else "") + "."
    if not timed:
        return text
    return (
        f"{text} Median speedup {statistics.median(speedups):.2f}x, "
        f"geometric mean {statistics.geometric_mean(speedups):.2f}x. "
        f"Below {_SLOWER}x: {sum(speedup < _SLOWER for speedup in speedups)}. "
        f"Left to XLA: {sum(row.custom_calls == 0 for row in timed)}."
    )


def line(row: Result, with_kernels: bool) -> str:
    if row.error:
        return f"{row.name}: {row.error}"
    headings, cells = _grid([row])
    figures = "  ".join(map(": ".join, zip(headings[1:], cells[1:], strict=True)))
    launches = "".join(f"\n    {time:9.1f} µs  {name[:80]}" for name, time in row.kernels)
    return f"{row.name:52}  {figures}{launches if with_kernels else ''}"


def terminal(table: Table) -> rich.table.Table:
    results = _shown(table)
    (first, *headings), *rows = _grid(results)
    columns = [rich.table.Column(heading, justify="right") for heading in headings]
    caption = f"{summary(table)}\n{table.machine}" if table.sampled else table.machine
    drawn = rich.table.Table(
        first, *columns, title=table.title, caption=caption, box=rich.box.SIMPLE_HEAD
    )
    for cells, row in zip(rows, results, strict=True):
        loses = row.error or (row.speedup or 1) < _SLOWER
        drawn.add_row(*cells, style="red" if loses else None)
    return drawn


def markdown(table: Table) -> str:
    headings, *rows = _grid(_shown(table))
    rule = ["---", *["---:"] * (len(headings) - 1)]
    lines = "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rule, *rows))
    lead = f"{summary(table)}\nThe worst:\n\n" if table.sampled else ""
    return f"`python -m benchmarks {table.arguments}` on {table.machine}:\n\n{lead}{lines}\n"


def update(page: str, tables: dict[str, Table]) -> str:
    """`page` with each table put between `<!-- benchmark NAME -->` and `<!-- end -->`."""
    for name, table in tables.items():
        between = re.search(rf"<!-- benchmark {name} -->\n(.*?)<!-- end -->", page, re.DOTALL)
        if between:
            page = page[: between.start(1)] + markdown(table) + page[between.end(1) :]
    return page


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report")
    parser.add_argument("files", nargs="+", type=Path, help="JSON files; a later one's suites win")
    parser.add_argument("--page", type=Path, help="a Markdown file whose tables to replace")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the suite `fuse` in")
    options = parser.parse_args()
    tables = {name: table for path in options.files for name, table in load(path).items()}
    if options.chart and "fuse" not in tables:
        parser.error("--chart needs results of the suite `fuse`")
    if options.page:
        options.page.write_text(update(options.page.read_text(), tables))
    else:
        for table in tables.values():
            print(f"## {table.title}\n\n{markdown(table)}")
    if options.chart:
        options.chart.write_text(chart.draw(tables["fuse"]))


if __name__ == "__main__":
    main()
