"""Simulated steps as an SVG picture: a panel for each layout, and in it a row for each pipeline rank."""

import math
import re
from collections.abc import Mapping
from itertools import groupby
from typing import Any
from xml.etree import ElementTree

from mcore_qwen35.layout import StagePlan
from mcore_qwen35.planner.prediction import Prediction
from mcore_qwen35.planner.simulation import Span

_LEFT, _WIDTH, _ROW, _LINE = 150, 1030, 14, 18
_MICROBATCHES = 24
_LONGEST_TEXT = 170
# Forward and backward.
_COLOURS = {
    "decoder layers": ("#7fb2e5", "#2a6bb0"),
    "with MTP": ("#8fd19e", "#2e8b4f"),
    "with the loss": ("#f7b977", "#cf6a14"),
}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _add(parent: ElementTree.Element, tag: str, text: str | None = None, **attributes: Any) -> ElementTree.Element:
    element = ElementTree.SubElement(
        parent, tag, {key.replace("_", "-"): str(value) for key, value in attributes.items()}
    )
    element.text = text and _NOT_IN_XML.sub("\ufffd", text)
    return element


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def timeline_svg(panels: Mapping[str, Prediction], title: str) -> str:
    """The panels share one scale of time."""
    timelines = {name: each.timeline(_MICROBATCHES) for name, each in panels.items()}
    longest = max(span.end for spans in timelines.values() for span in spans)
    svg = ElementTree.Element(
        "svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "11"}
    )
    _add(svg, "title", title)
    _add(svg, "rect", width="100%", height="100%", fill="white")
    _add(svg, "text", title, x=8, y=_LINE, font_size=13, font_weight="bold")
    for number, (name, colours) in enumerate(_COLOURS.items()):
        left = _LEFT + 250 * number
        for direction, colour in enumerate(colours):
            _add(svg, "rect", x=left + 14 * direction, y=_LINE + 9, width=12, height=12, fill=colour)
        _add(svg, "text", f"forward, backward: {name}", x=left + 32, y=2 * _LINE + 1)
    top = 2 * _LINE + 8
    for name, prediction in panels.items():
        top = _panel(svg, name, prediction, timelines[name], top, _WIDTH / longest)
    tick = min(
        step
        for unit in [10 ** math.floor(math.log10(longest / 10))]
        for step in (unit, 2 * unit, 5 * unit, 10 * unit)
        if longest / step <= 10
    )
    for number in range(int(longest / tick) + 1):
        x = round(_LEFT + number * tick * _WIDTH / longest, 1)
        _add(svg, "path", d=f"M{x} {top}v4", stroke="black")
        _add(svg, "text", f"{number * tick:g} s", x=x, y=top + 15, text_anchor="middle")
    width, height = _LEFT + _WIDTH + 20, top + 24
    svg.attrib |= {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def _panel(
    svg: ElementTree.Element, name: str, prediction: Prediction, spans: list[Span], top: int, scale: float
) -> int:
    """Returns where it ends."""
    placement, drawn, whole = (
        prediction.placement,
        1 + max(span.of.microbatch for span in spans),
        prediction.schedule.microbatches,
    )
    heading = (
        f"{name}: {prediction.step_seconds:.3g} s a step"
        + f" ({drawn} of its {whole} micro-batches are drawn)" * (drawn < whole)
    )
    _add(svg, "text", heading, x=8, y=top + _LINE, font_weight="bold")
    _add(
        svg,
        "text",
        _cut(f"{placement.layout}, mtp.loss_stage: {placement.mtp_loss_stage}", _LONGEST_TEXT),
        x=8,
        y=top + _LINE + 14,
    )
    top += 2 * _LINE + 4
    for rank in range(placement.layout.pp_size):
        held = prediction.letters_of(rank)
        _add(svg, "text", _cut(f"{rank}: {held}", 22), x=8, y=top + rank * _ROW + 10)

    def kind(span: Span) -> tuple[int, bool]:
        return span.of.stage, span.of.backward

    for (index, backward), alike in groupby(sorted(spans, key=kind), kind):
        stage = placement.stages[index]
        outline = "".join(
            f"M{_LEFT + span.start * scale:.1f} {top + stage.pp_rank * _ROW}h{width:.1f}v{_ROW - 2}h-{width:.1f}z"
            for span in alike
            for width in [(span.end - span.start) * scale]
            if width
        )
        path = _add(svg, "path", d=outline, fill=_colours(stage)[backward], stroke="white", stroke_width=0.4)
        _add(path, "title", f"Stage {index}, {'backward' if backward else 'forward'}: {stage.describe()}")
    return top + placement.layout.pp_size * _ROW + 2


def _colours(stage: StagePlan) -> tuple[str, str]:
    return _COLOURS["with the loss" if stage.has_loss else "with MTP" if stage.has_drafter else "decoder layers"]
