"""Draws an explanation: the images, their overlays, the label and its probability."""

import textwrap
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fedprompt.client.heatmaps.explaining import Explanation, Panel, SlideMap
from fedprompt.common.tasks.base import Prediction

_WIDTH, _MARGIN, _GAP, _LINE = 940, 20, 10, 22
_INK, _QUIET = "#1c232b", "#59636e"
_FOR, _AGAINST = (255, 60, 0), (0, 110, 255)
_MOST_OPAQUE = 0.65
_SMALLEST_MARK = 12
_CAUTION = "Research output. Not for diagnosis."


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)


def draw(explanation: Explanation, prediction: Prediction) -> Image.Image:
    """It names no patient and no file, so that it can go to a PACS."""
    name, panels = explanation.name, explanation.panels
    title = f"{name}: probability {prediction.probabilities[name]:.1%}"
    if prediction.label != name:
        title = f"{prediction.label.replace('|', ', ') or 'No finding'}. Shown is {title}"
    rows = [_text(title, 24, _INK)]
    key = f"Orange marks what speaks for {name}."
    if explanation.slide:
        rows.append(_slide(explanation.slide))
        key += (
            " The squares are the tiles that the model saw, and blue ones speak against that class."
        )
    strongest = max(float(panel.evidence.max()) for panel in panels)
    overlays = [_overlay(panel, strongest) for panel in panels]
    if len(panels) == 1:
        rows.append(_side_by_side([panels[0].image, *overlays], ["", panels[0].caption]))
    else:
        rows.append(_side_by_side([panel.image for panel in panels], []))
        rows.append(_side_by_side(overlays, [panel.caption for panel in panels]))
        key += " These images count most."
    rows += [_text(key, 15, _QUIET), _text(_CAUTION, 15, _INK)]
    height = sum(row.height + _GAP for row in rows) - _GAP + 2 * _MARGIN
    page, top = Image.new("RGB", (_WIDTH, height), "white"), _MARGIN
    for row in rows:
        page.paste(row, ((_WIDTH - row.width) // 2, top))
        top += row.height + _GAP
    return page


def _text(text: str, size: int, colour: str) -> Image.Image:
    width = _WIDTH - 2 * _MARGIN
    lines = textwrap.wrap(
        text.encode(errors="replace").decode(), int(1.7 * width / size), max_lines=4
    )
    row = Image.new("RGB", (width, round(1.35 * size * len(lines))), "white")
    ImageDraw.Draw(row).multiline_text((0, 0), "\n".join(lines), colour, _font(size))
    return row


def _side_by_side(images: list[Image.Image], captions: list[str]) -> Image.Image:
    step = (_WIDTH - 2 * _MARGIN + _GAP) // len(images)
    side = step - _GAP
    row = Image.new("RGB", (step * len(images) - _GAP, side + _LINE * any(captions)), "white")
    for place, image in enumerate(images):
        row.paste(image.resize((side, side), Image.Resampling.BICUBIC), (place * step, 0))
    for place, caption in enumerate(captions):
        ImageDraw.Draw(row).text((place * step, side + 3), caption, _QUIET, _font(14))
    return row


def _overlay(panel: Panel, strongest: float) -> Image.Image:
    """Over the image in grey, so that no colour of its own can be taken for evidence."""
    share = np.clip(panel.evidence / max(strongest, 1e-12), 0, 1)
    opacity = Image.fromarray((255 * _MOST_OPAQUE * share).astype(np.uint8))
    opacity = opacity.resize(panel.image.size, Image.Resampling.BICUBIC)
    grey = panel.image.convert("L").convert("RGB")
    return Image.composite(Image.new("RGB", grey.size, _FOR), grey, opacity)


def _slide(slide: SlideMap) -> Image.Image:
    picture = slide.thumbnail.convert("L").convert("RGB")
    pen = ImageDraw.Draw(picture, "RGBA")
    strongest = max(abs(score) for *_, score in slide.tiles) or 1
    for x, y, side, score in slide.tiles:
        half, colour = max(side, _SMALLEST_MARK) / 2, _FOR if score > 0 else _AGAINST
        fill = (*colour, round(255 * _MOST_OPAQUE * abs(score) / strongest))
        pen.rectangle((x - half, y - half, x + half, y + half), fill, colour)
    return picture
