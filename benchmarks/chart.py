"""The bar chart of the docs, as SVG."""

from benchmarks.timing import Timing

COLOURS = {"floor": "#c5ccc9", "ours": "#0c6b4b", "ours, async": "#62b394", "chat-sdk": "#6b7773"}
WIDTH, LEFT, LONGEST, ROW = 720, 110, 520, 21


def draw(groups: dict[str, dict[str, Timing]]) -> str:
    scale = LONGEST / max(timing.median for group in groups.values() for timing in group.values())
    parts, y = ['<text x="16" y="26">Median milliseconds. Shorter is faster.</text>'], 34
    for title, group in groups.items():
        y += ROW + 10
        parts.append(f'<text x="16" y="{y}" font-weight="bold">{title}</text>')
        for name in filter(group.__contains__, COLOURS):
            y, length = y + ROW, group[name].median * scale
            parts += [
                f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{name}</text>',
                f'<rect x="{LEFT}" y="{y - 12}" width="{length:.0f}" height="15" rx="2" '
                f'fill="{COLOURS[name]}"/>',
                f'<text x="{LEFT + length + 6:.0f}" y="{y}">{group[name].median:.2f}</text>',
            ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 20}" '
            'font-family="system-ui, sans-serif" font-size="13" fill="#14211c">',
            '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )
