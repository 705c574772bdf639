"""Draws the ratios in the tables of `docs/performance.md` as `docs/performance.svg`."""

import math
import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| (\w+) \|(?: \S+ \|){5,6} ([\d.]+) \| \S+ \| \S+ \|$", re.MULTILINE)
LEFT, OCTAVE, LINE = 260, 80, 16
FONT = 'font-family="sans-serif" font-size="12"'

rows = [
    (name, float(ratio))
    for name, ratio in ROW.findall((DOCS / "performance.md").read_text("utf-8"))
]
height = (len(rows) + 3) * LINE
parts = [
    f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" {FONT}>',
    '<rect width="100%" height="100%" fill="white"/>',
    f'<text x="{LEFT}" y="14">Speed relative to the fastest correct peer</text>',
]
for power in range(6):
    x = LEFT + power * OCTAVE
    parts.append(f'<path d="M{x} {LINE + 4}V{height - LINE}" stroke="#ccc"/>')
    parts.append(f'<text x="{x}" y="{height - 3}" text-anchor="middle">{2**power}x</text>')
for number, (name, ratio) in enumerate(rows, 2):
    y, length = number * LINE, round(math.log2(ratio) * OCTAVE)
    colour = "#2b6cb0" if ratio >= 1 else "#c53030"
    parts.append(f'<text x="{LEFT - 70}" y="{y + 4}" text-anchor="end">{name}</text>')
    parts.append(f'<path d="M{LEFT} {y}h{length}" stroke="{colour}" stroke-width="11"/>')
    parts.append(f'<text x="{LEFT + max(length, 0) + 4}" y="{y + 4}">{ratio:.1f}</text>')
(DOCS / "performance.svg").write_text("\n".join([*parts, "</svg>\n"]), "utf-8")
