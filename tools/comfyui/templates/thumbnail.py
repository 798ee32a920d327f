"""A template's picture in the browser: its name over a drawn strip of film, which no one will take for its output."""

from __future__ import annotations

from PIL import Image, ImageDraw, ImageFont

from .graph import Template

SIDE = 400
OVERSAMPLING = 3
"""Pillow draws shapes with hard edges."""
BACKGROUNDS = {
    "Wan": "#273a78",
    "TurboWan": "#553080",
    "HunyuanVideo": "#14566b",
    "MiniMax": "#7d2a44",
    "LTX": "#1f5c45",
}
INK, FILM, ACCENT = "#ffffff", "#14161c", "#f2c14e"


def draw(template: Template) -> Image.Image:
    background = next(colour for family, colour in BACKGROUNDS.items() if template.model.startswith(family))
    kinds = {node.kind for node in template.nodes}
    picture = Image.new("RGB", (SIDE * OVERSAMPLING,) * 2, background)
    pen = Pen(picture)
    pen.text(72, template.model, 40, INK)
    pen.text(118, template.task, 25, ACCENT)
    if kinds & {"AttentionPatchCompare", "AttentionPatchSweep"}:
        _bars(pen)
    else:
        _film(pen, from_image="LoadImage" in kinds)
    pen.text(318, "Attention Patch", 22, INK)
    return picture.resize((SIDE, SIDE), Image.Resampling.LANCZOS)


class Pen:
    """Takes the finished thumbnail's coordinates."""

    def __init__(self, picture: Image.Image) -> None:
        self._draw = ImageDraw.Draw(picture)

    def text(self, y: int, words: str, size: int, colour: str) -> None:
        font = ImageFont.load_default(size * OVERSAMPLING)
        self._draw.text((SIDE / 2 * OVERSAMPLING, y * OVERSAMPLING), words, colour, font, anchor="mm")

    def box(self, x: int, y: int, width: int, height: int, colour: str, radius: int = 3) -> None:
        corners = [value * OVERSAMPLING for value in (x, y, x + width, y + height)]
        self._draw.rounded_rectangle(corners, radius * OVERSAMPLING, colour)


def _film(pen: Pen, from_image: bool) -> None:
    """A picture or some lines of text, and then three frames in which a disc rises."""
    pen.box(20, 182, 76, 76, INK, radius=8)
    if from_image:
        pen.box(26, 188, 64, 64, "#5b7fb5")
        pen.box(32, 222, 24, 24, ACCENT, radius=12)
    else:
        for line, width in enumerate((54, 44, 54, 30)):
            pen.box(31, 196 + 14 * line, width, 6, FILM)
    pen.box(112, 164, 268, 112, FILM, radius=8)
    for x in range(121, 370, 20):
        pen.box(x, 170, 10, 7, INK, radius=2)
        pen.box(x, 263, 10, 7, INK, radius=2)
    for frame in range(3):
        x = 120 + 86 * frame
        pen.box(x, 184, 80, 72, "#5b7fb5")
        pen.box(x + 8 + 20 * frame, 224 - 16 * frame, 24, 24, ACCENT, radius=12)


def _bars(pen: Pen) -> None:
    pen.box(60, 160, 280, 120, FILM, radius=8)
    for row, width in enumerate((70, 130, 180, 248)):
        pen.box(76, 174 + 25 * row, width, 17, ACCENT if row == 3 else "#5b7fb5")
