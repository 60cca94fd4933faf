"""Draw the README's chart from the first table of docs/performance.md."""

import re
from html import escape

from .harness import ROOT

PERFORMANCE_PAGE_PATH, CHART_PATH = ROOT / "docs/performance.md", ROOT / "docs/images/speed.svg"
CHART_WIDTH, TOP_MARGIN, ROW_HEIGHT, LEFT_MARGIN, RIGHT_MARGIN = 760, 76, 26, 390, 60
TITLE = "How many times as fast lookonce is"
SUBTITLE = "The other tool's time divided by lookonce's: whole commands, the same weights, two CPU cores"


def read_speedups() -> list[tuple[str, str, float]]:
    """The work, the peer and the ratio, which are a row's first, second and last cells."""
    table = PERFORMANCE_PAGE_PATH.read_text().partition("\n|---")[2].partition("\n\n")[0]
    rows = [line.replace("`", "").strip("| ").split(" | ") for line in table.splitlines()[1:]]
    return [(row[0], row[1], float(re.findall(r"([\d.]+)x", row[-1])[0])) for row in rows]


def render_chart() -> str:
    rows = read_speedups()
    height, pixels_per_ratio = (
        TOP_MARGIN + ROW_HEIGHT * len(rows) + 26,
        (CHART_WIDTH - LEFT_MARGIN - RIGHT_MARGIN) / max(ratio for *_, ratio in rows),
    )
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {CHART_WIDTH} {height}" width="{CHART_WIDTH}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="{CHART_WIDTH}" height="{height}" rx="6" fill="#fff"/>',
        f'<text x="16" y="28" font-size="17" font-weight="bold">{TITLE}</text>',
        f'<text x="16" y="48" fill="#59636e">{escape(SUBTITLE)}</text>',
    ]
    for index, (workload, peer, ratio) in enumerate(rows):
        y, length = TOP_MARGIN + index * ROW_HEIGHT, ratio * pixels_per_ratio
        parts += [
            f'<text x="16" y="{y + 4}">{escape(workload)} <tspan fill="#59636e">against {escape(peer)}</tspan></text>',
            f'<rect x="{LEFT_MARGIN}" y="{y - 9}" width="{length:.0f}" height="18" fill="#2f81f7"/>',
            f'<text x="{LEFT_MARGIN + length + 6:.0f}" y="{y + 4}" font-weight="bold">{ratio:.1f}x</text>',
        ]
    baseline_x = round(LEFT_MARGIN + pixels_per_ratio)
    parts += [
        f'<path d="M{baseline_x} {TOP_MARGIN - 14}V{height - 32}" stroke="#1f2328" stroke-dasharray="3 3"/>',
        f'<text x="{baseline_x}" y="{height - 16}" text-anchor="middle" fill="#59636e">as fast</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    CHART_PATH.write_text(render_chart())
