"""The chart of docs/performance.md, from a run with the peers."""

from collections.abc import Mapping

from benchmarks.peers import PEERS

PANELS = {
    "basic": "basic: placements a second (more is better)",
    "openb": "openb: placements a second (more is better)",
    "latency p50": "one task, submitted to assigned: median ms (less is better)",
}
WIDTH, LEFT, LONGEST, ROW = 640, 110, 440, 22


def chart(medians: Mapping[str, float]) -> str:
    parts, y = [], 4
    for measure, title in PANELS.items():
        names = {"Berth": measure} | {peer: f"{measure}, {peer}" for peer in PEERS}
        bars = {label: medians[name] for label, name in names.items() if name in medians}
        if bars:
            y += ROW
            parts.append(f'<text x="12" y="{y}" font-weight="600">{title}</text>')
        for label, value in bars.items():
            y += ROW
            length = LONGEST * value / max(bars.values())
            colour = "#1f6feb" if label == "Berth" else "#8c959f"
            text = f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
            parts += [
                f'<text x="12" y="{y}">{label}</text>',
                f'<rect x="{LEFT}" y="{y - 13}" width="{length:.0f}" height="16" fill="{colour}"/>',
                f'<text x="{LEFT + length + 6:.0f}" y="{y}">{text}</text>',
            ]
        y += 10
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y}" width="{WIDTH}"'
    style = 'font-family="sans-serif" font-size="13" fill="#1f2328">'
    background = '<rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([f"{head} {style}", background, *parts, "</svg>\n"])
