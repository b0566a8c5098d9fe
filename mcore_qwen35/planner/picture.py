"""Simulated steps as an SVG picture: a panel for each layout, and in it a row for each pipeline rank."""

import math
import re
from collections.abc import Mapping
from itertools import groupby
from xml.etree import ElementTree

from mcore_qwen35.layout import StagePlan
from mcore_qwen35.planner.prediction import Prediction
from mcore_qwen35.planner.simulation import Span

# In pixels.
_LEFT = 150  # of the timelines
_WIDTH = 1030
_ROW = 14
_LINE = 18
_MICROBATCHES = 24
_LONGEST_TEXT = 170
# Forward and backward.
_COLOURS = {
    "decoder layers": ("#7fb2e5", "#2a6bb0"),
    "with MTP": ("#8fd19e", "#2e8b4f"),
    "with the loss": ("#f7b977", "#cf6a14"),
}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _add(parent: ElementTree.Element, tag: str, text: str | None = None, **attributes: object) -> ElementTree.Element:
    svg_attributes = {key.replace("_", "-"): str(value) for key, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, svg_attributes)
    if text:
        element.text = _NOT_IN_XML.sub("\ufffd", text)
    return element


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def timeline_svg(panels: Mapping[str, Prediction], title: str) -> str:
    """Returns the text of an SVG file with a panel for each named prediction. The panels share one scale of time."""
    timelines = {name: prediction.timeline(_MICROBATCHES) for name, prediction in panels.items()}
    longest = max(span.end for spans in timelines.values() for span in spans)
    svg = ElementTree.Element(
        "svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "11"}
    )
    _add(svg, "title", title)
    _add(svg, "rect", width="100%", height="100%", fill="white")
    _add(svg, "text", title, x=8, y=_LINE, font_size=13, font_weight="bold")
    _draw_legend(svg)
    top = 2 * _LINE + 8
    for name, prediction in panels.items():
        top = _draw_panel(svg, name, prediction, timelines[name], top, _WIDTH / longest)
    _draw_time_axis(svg, longest, top)
    width = _LEFT + _WIDTH + 20
    height = top + 24
    svg.attrib |= {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def _draw_legend(svg: ElementTree.Element) -> None:
    for number, (name, colours) in enumerate(_COLOURS.items()):
        left = _LEFT + 250 * number
        for direction, colour in enumerate(colours):
            _add(svg, "rect", x=left + 14 * direction, y=_LINE + 9, width=12, height=12, fill=colour)
        _add(svg, "text", f"forward, backward: {name}", x=left + 32, y=2 * _LINE + 1)


def _draw_time_axis(svg: ElementTree.Element, seconds: float, top: int) -> None:
    # The smallest round interval of which the axis holds at most ten.
    unit = 10 ** math.floor(math.log10(seconds / 10))
    tick = min(interval for interval in (unit, 2 * unit, 5 * unit, 10 * unit) if seconds / interval <= 10)
    for number in range(int(seconds / tick) + 1):
        x = round(_LEFT + number * tick * _WIDTH / seconds, 1)
        _add(svg, "path", d=f"M{x} {top}v4", stroke="black")
        _add(svg, "text", f"{number * tick:g} s", x=x, y=top + 15, text_anchor="middle")


def _draw_panel(
    svg: ElementTree.Element, name: str, prediction: Prediction, spans: list[Span], top: int, scale: float
) -> int:
    """Draws one layout at `scale` pixels a second, and returns where its panel ends."""
    placement = prediction.placement
    heading = f"{name}: {prediction.step_seconds:.3g} s a step"
    drawn = 1 + max(span.of.microbatch for span in spans)
    if drawn < prediction.schedule.microbatches:
        heading += f" ({drawn} of its {prediction.schedule.microbatches} micro-batches are drawn)"
    subheading = _cut(f"{placement.layout}, mtp.loss_stage: {placement.mtp_loss_stage}", _LONGEST_TEXT)
    _add(svg, "text", heading, x=8, y=top + _LINE, font_weight="bold")
    _add(svg, "text", subheading, x=8, y=top + _LINE + 14)
    top += 2 * _LINE + 4
    for rank in range(placement.layout.pp_size):
        _add(svg, "text", _cut(f"{rank}: {prediction.letters_of(rank)}", 22), x=8, y=top + rank * _ROW + 10)

    def stage_and_direction(span: Span) -> tuple[int, bool]:
        return span.of.stage, span.of.backward

    # One path holds all of a stage's passes in one direction.
    for (index, backward), alike in groupby(sorted(spans, key=stage_and_direction), stage_and_direction):
        stage = placement.stages[index]
        outline = "".join(_rectangle(span, top + stage.pp_rank * _ROW, scale) for span in alike)
        forward_colour, backward_colour = _colours(stage)
        colour = backward_colour if backward else forward_colour
        path = _add(svg, "path", d=outline, fill=colour, stroke="white", stroke_width=0.4)
        _add(path, "title", f"Stage {index}, {'backward' if backward else 'forward'}: {stage.describe()}")
    return top + placement.layout.pp_size * _ROW + 2


def _rectangle(span: Span, top: int, scale: float) -> str:
    """Returns the SVG path of one pass, or nothing if it takes no time."""
    width = (span.end - span.start) * scale
    if not width:
        return ""
    return f"M{_LEFT + span.start * scale:.1f} {top}h{width:.1f}v{_ROW - 2}h-{width:.1f}z"


def _colours(stage: StagePlan) -> tuple[str, str]:
    if stage.has_loss:
        return _COLOURS["with the loss"]
    if stage.has_drafter:
        return _COLOURS["with MTP"]
    return _COLOURS["decoder layers"]
