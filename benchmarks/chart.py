"""Ratios as bars on a logarithmic axis, in SVG."""

import math

_LEVEL_X, _DECADE, _ROW = 220, 150, 26


def draw(ratios):
    height = _ROW * len(ratios) + 60
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="660" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LEVEL_X}" y="20">Times the speed of restic</text>',
    ]
    for mark in (1, 10, 100):
        x = _LEVEL_X + _DECADE * math.log10(mark)
        parts.append(f'<path d="M{x} 30V{height - 24}" stroke="#bbb"/>')
        parts.append(f'<text x="{x}" y="{height - 8}" text-anchor="middle">{mark}</text>')
    for index, (label, ratio) in enumerate(ratios.items()):
        y, length = 36 + _ROW * index, _DECADE * math.log10(ratio)
        colour = "#2a6fb0" if ratio >= 1 else "#c0502e"
        parts += [
            f'<text x="10" y="{y + 13}">{label}</text>',
            f'<path d="M{_LEVEL_X} {y + 8}h{length:.0f}" stroke="{colour}" stroke-width="17"/>',
            f'<text x="{_LEVEL_X + max(length, 0) + 6:.0f}" y="{y + 13}">{ratio:.3g}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
