"""Horizontal bars as SVG, side by side for each workload. A bar's label is bold in Markdown if it is ours."""

from collections.abc import Mapping
from html import escape

_LABELS, _PANEL, _ROW, _TOP = 250, 220, 24, 34


def bars(panels: Mapping[str, Mapping[str, float]]) -> str:
    labels = list(next(iter(panels.values())))
    width, height = _LABELS + _PANEL * len(panels), _TOP + _ROW * len(labels) + 30
    scale = (_PANEL - 50) / max(value for panel in panels.values() for value in panel.values())
    parts = [f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>']
    for row, label in enumerate(labels):
        weight = "bold" if label.startswith("**") else "normal"
        text = escape(label.replace("*", "").replace("`", ""))
        parts.append(f'<text x="12" y="{_TOP + _ROW * row + 14}" font-weight="{weight}">{text}</text>')
    for column, (title, values) in enumerate(panels.items()):
        left = _LABELS + _PANEL * column
        parts.append(f'<text x="{left}" y="20" font-weight="bold">{escape(title)}</text>')
        for row, (label, value) in enumerate(values.items()):
            top, colour = _TOP + _ROW * row, "#0c7a55" if label.startswith("**") else "#a9b1ba"
            parts.append(f'<rect x="{left}" y="{top}" width="{value * scale:.0f}" height="18" fill="{colour}"/>')
            parts.append(f'<text x="{left + value * scale + 5:.0f}" y="{top + 14}">{value:.2f}</text>')
        line = f"M{left + scale:.0f} {_TOP - 4}v{_ROW * len(labels) + 2}"
        parts.append(f'<path d="{line}" stroke="#24292f" stroke-dasharray="3"/>')
    parts.append(
        f'<text x="{_LABELS}" y="{height - 10}">Time over the same writes untracked (dashed). Less is better.</text>'
    )
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#24292f">'
    return "\n".join([opening, *parts, "</svg>\n"])
