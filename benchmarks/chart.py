"""Draws a table's speedups over XLA as an SVG bar chart."""

from html import escape

from benchmarks.result import OURS, PLAIN, Result, Table

_WIDTH, _LABELS, _BARS, _TOP, _ROW = 860, 300, 400, 52, 26
_LONGEST = 3.0  # a larger speedup gets a broken bar, or the others could not be told apart
_STYLE = (
    "text{font:13px system-ui,sans-serif;fill:#24292f}.title{font-weight:600}"
    ".faster{fill:#2f81f7}.level{fill:#8c959f}line{stroke:#24292f;stroke-dasharray:3}"
)


def _speedup(row: Result) -> float:
    return row.microseconds[PLAIN] / row.microseconds[OURS]


def _figure(row: Result) -> str:
    best = "" if row.best_rival == PLAIN else f" ({row.speedup:.2f}x over {row.best_rival})"
    return f"{_speedup(row):.2f}x{best}"


def draw(table: Table) -> str:
    bars = [(row, _speedup(row)) for row in table.results if row.speedup]
    unit = _BARS / _LONGEST
    bottom = _TOP + _ROW * len(bars)
    parts = [
        f"<style>{_STYLE}</style>",
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        f'<text x="12" y="22" class="title">{escape(table.title)}</text>',
        f'<text x="12" y="40">Speedup over XLA, by device time. {escape(table.machine)}</text>',
    ]
    for i, (row, speedup) in enumerate(bars):
        y, length = _TOP + _ROW * i, min(speedup, _LONGEST) * unit
        kind = "faster" if speedup > 1.02 else "level"
        parts += [
            f'<text x="{_LABELS - 8}" y="{y + 15}" text-anchor="end">{escape(row.name)}</text>',
            f'<rect x="{_LABELS}" y="{y + 2}" width="{length:.1f}" height="18" class="{kind}"/>',
            f'<text x="{_LABELS + max(length, unit) + 6:.1f}" y="{y + 15}">{_figure(row)}</text>',
        ]
        if speedup > _LONGEST:
            parts.append(f'<path d="M{_LABELS + _BARS - 30} {y}h6l-8 22h-6z" fill="#fff"/>')
    level = f"{_LABELS + unit:.1f}"
    parts.append(f'<line x1="{level}" y1="{_TOP}" x2="{level}" y2="{bottom}"/>')
    size = f'width="{_WIDTH}" height="{bottom + 12}" viewBox="0 0 {_WIDTH} {bottom + 12}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
