"""Draws Attention Compare's speed against error. It uses Pillow, which ComfyUI brings."""

from __future__ import annotations

import math
from typing import Any

import numpy
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

WIDTH, HEIGHT = 900, 560
LEFT, TOP, RIGHT, BOTTOM = 70, 50, 740, 490
SMALLEST_ERROR = 1e-4
COLOURS = ("#555555", "#0072b2", "#56b4e9", "#009e73", "#8fbf3f", "#cc79a7")
SPARSE_COLOUR = "#d55e00"


def chart(facts: dict[str, Any], title: str) -> Tensor:
    """As a ComfyUI image."""
    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(15)
    rows = [row for row in facts["rows"] if row["error"] is not None]
    errors = [max(x, SMALLEST_ERROR) for x in (facts["max_error"], *(row["error"] for row in rows))]
    lowest, highest = math.floor(math.log10(min(errors))), math.floor(math.log10(max(errors))) + 1
    fastest = 1.12 * max([1, *(row["speed_up"] for row in rows)])

    def at(error: float, speed: float) -> tuple[float, float]:
        across = (math.log10(max(error, SMALLEST_ERROR)) - lowest) / (highest - lowest)
        return LEFT + across * (RIGHT - LEFT), BOTTOM - speed / fastest * (BOTTOM - TOP)

    def write(x: float, y: float, text: str, anchor: str, colour: str = "black") -> None:
        draw.text((x, y), text, colour, font, anchor)

    def dot(x: float, y: float, radius: int, **paint: Any) -> None:
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), **paint)

    write(LEFT, TOP / 2, f"Self-attention's speed-up over no patch, on {title}", "lm")
    write((LEFT + RIGHT) / 2, HEIGHT - 22, "Error against exact attention", "mm")
    for power in range(lowest, highest + 1):
        x, _ = at(10.0**power, 0)
        draw.line((x, TOP, x, BOTTOM), "#dddddd")
        write(x, BOTTOM + 8, f"{10.0**power:g}", "ma")
    step = math.ceil(fastest / 4) / 2
    for speed in (step * n for n in range(int(fastest / step) + 1)):
        _, y = at(1, speed)
        draw.line((LEFT, y, RIGHT, y), "#dddddd")
        write(LEFT - 8, y, f"{speed:g}x", "rm")
    limit, _ = at(facts["max_error"], 0)
    draw.line((limit, TOP, limit, BOTTOM), "#999999", 2)
    write(limit - 6, BOTTOM - 6, "max_error", "rd", "#777777")

    sparse = [row for row in rows if row["setting"].startswith("sla") and not row["reasons"]]
    draw.line([at(row["error"], row["speed_up"]) for row in sparse], SPARSE_COLOUR, 2)
    legend = [(row["setting"], colour) for row, colour in zip(facts["rows"], COLOURS, strict=False)]
    for row in reversed(rows):
        x, y = at(row["error"], row["speed_up"])
        if row in sparse or row["setting"] in dict(legend):
            dot(x, y, 6, fill=dict(legend).get(row["setting"], SPARSE_COLOUR), outline="white")
        if row in sparse:
            write(x - 10, y - 6, row["setting"].split()[1], "rd", SPARSE_COLOUR)
        if row["setting"] == facts["recommended"]["setting"]:
            dot(x, y, 11, outline="black", width=2)
    for line, (name, colour) in enumerate([*legend, ("sla", SPARSE_COLOUR), ("recommended", "")]):
        y = TOP + 14 + 26 * line
        dot(RIGHT + 26, y, 6 if colour else 9, **{"fill": colour} if colour else {"outline": "black", "width": 2})
        write(RIGHT + 42, y, name, "lm")
    return torch.from_numpy(numpy.array(image))[None] / 255
