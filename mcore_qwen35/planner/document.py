"""A plan as a complete config: the user's own, with the plan's choices in it."""

import textwrap
from typing import Any

import yaml

from mcore_qwen35.planner.choices import SIZE_KEYS, Changes, arithmetic_changes
from mcore_qwen35.planner.prediction import Prediction
from mcore_qwen35.trainer.config.run import LAYOUT_KEY, LOSS_STAGE_KEY, Run


def all_choices(changes: Changes, best: Prediction) -> Changes:
    placement = best.placement
    chosen = changes | {SIZE_KEYS["PP"]: placement.layout.pp_size, LAYOUT_KEY: str(placement.layout)}
    return chosen | ({LOSS_STAGE_KEY: placement.mtp_loss_stage} if placement.has_mtp else {})


def with_choices(document: dict[str, Any], choices: Changes) -> dict[str, dict[str, Any]]:
    """The model comes first, and the sections that hold choices last."""
    changed = dict.fromkeys(["parallel", *(name.partition(".")[0] for name in choices)])
    order = dict.fromkeys(["model", *(name for name in document if name not in changed), *changed])
    sections = {
        name: {key: value for key, value in document.get(name, {}).items() if value is not None} for name in order
    }
    for name, value in choices.items():
        section, _, key = name.partition(".")
        sections[section][key] = value
    return {name: section for name, section in sections.items() if section}


def as_yaml(run: Run, document: dict[str, Any], choices: Changes) -> str:
    marks, lines = arithmetic_changes(run, choices), []
    for section, values in with_choices(document, choices).items():
        lines.append(f"{section}:\n")
        for key, value in values.items():
            if why := marks.get(f"{section}.{key}"):
                lines.append(f"  # This changes the arithmetic: {why}.\n")
            lines.append(textwrap.indent(yaml.safe_dump({key: value}, sort_keys=False, width=10**6), "  "))
    return "".join(lines)
