"""The cards' pictures, as SVG, so that saving needs no plotting library."""

import math
from collections.abc import Mapping, Sequence

TRAINING_CURVE, CALIBRATION_PLOT = "ppo_training_curve.svg", "critic_calibration.svg"
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 520, 300, 70, 500, 30, 250
COLOURS = ("#0072b2", "#d55e00", "#009e73")  # colour-blind readers can tell these apart
MAX_POINTS, MAX_DOTS = 200, 20

Points = Sequence[tuple[float, float]]


def line_plot(lines: Mapping[str, Points], x_label: str, y_label: str, *, diagonal: bool = False) -> str:
    """Draw up to three named lines. With `diagonal`, both axes have the same range, and y = x is marked."""
    finite = {name: [point for point in points if math.isfinite(point[1])] for name, points in lines.items()}
    lines = {name: _downsampled(points) for name, points in finite.items()}
    xs, ys = ([point[axis] for points in lines.values() for point in points] for axis in (0, 1))
    x_ticks, y_ticks = (_ticks(xs + ys), _ticks(xs + ys)) if diagonal else (_ticks(xs), _ticks(ys))

    def x_at(x: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]):.1f}"

    def y_at(y: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]):.1f}"

    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for y in y_ticks:
        parts.append(f'<path d="M{LEFT} {y_at(y)}H{RIGHT}" stroke="#ddd"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y_at(y)}" dy="4" text-anchor="end">{y:g}</text>')
    parts += [f'<text x="{x_at(x)}" y="{BOTTOM + 18}">{x:g}</text>' for x in x_ticks]
    parts.append(f'<text x="{(LEFT + RIGHT) // 2}" y="{BOTTOM + 40}">{x_label}</text>')
    parts.append(f'<text transform="translate(16 {(TOP + BOTTOM) // 2}) rotate(-90)">{y_label}</text>')
    if diagonal:
        parts.append(f'<path d="M{LEFT} {BOTTOM}L{RIGHT} {TOP}" stroke="#888" stroke-dasharray="4"/>')
    for number, ((name, points), colour) in enumerate(zip(lines.items(), COLOURS, strict=False)):
        path = " ".join(f"{x_at(x)},{y_at(y)}" for x, y in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        if len(points) <= MAX_DOTS:
            parts += [f'<circle cx="{x_at(x)}" cy="{y_at(y)}" r="3" fill="{colour}"/>' for x, y in points]
        parts.append(f'<text x="{LEFT + 40 + 90 * number}" y="18" fill="{colour}">{name}</text>')
    style = 'font-family="sans-serif" font-size="12" text-anchor="middle"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" {style}>'
    return "\n".join([opening, *parts, "</svg>\n"])


def _downsampled(points: Points) -> Points:
    """Average neighbouring points down to `MAX_POINTS`, so that the file stays small for a long run."""
    size = max(1, math.ceil(len(points) / MAX_POINTS))
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(sum(x for x, _ in run) / len(run), sum(y for _, y in run) / len(run)) for run in runs]


def _ticks(numbers: Sequence[float]) -> list[float]:
    """Return round numbers, evenly spaced, that span `numbers`."""
    low, high = min(numbers, default=0), max(numbers, default=0)
    rough = (high - low) / 6 or 1
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / step)
    return [step * index for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]
