"""Parses the command line, runs a command, and turns its failure into one message and an exit status."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from mcore_qwen35 import __version__
from mcore_qwen35.cli import capture, export_megatron, gpu_check, plan, prepare
from mcore_qwen35.cli.rows import add_row_options
from mcore_qwen35.console import show_notes
from mcore_qwen35.trainer.config.loading import UnknownKeysError
from mcore_qwen35.trainer.config.schema import OptimizerSection
from mcore_qwen35.trainer.runtime.failures.causes import report_failure
from mcore_qwen35.trainer.runtime.failures.record import FailureContext


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mcore-qwen35", description="Qwen3.5 and its MTP head on Megatron-Core.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, description: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=description, description=description)
        added.add_argument("config", type=Path, metavar="CONFIG.yaml", help="the run's settings")
        added.add_argument(
            "overrides", nargs="*", default=[], metavar="section.key=value", help="settings that replace the file's"
        )
        return added

    command("train", "Pretrain or fine-tune. It resumes by itself, and without torchrun starts its own ranks.")
    capture.add_options(command("capture", "Run the frozen model over the data, and store what its drafter reads."))
    check = command("check", "Validate a config and show what each rank holds, with no GPU and no weights.")
    check.add_argument("--json", action="store_true", help="print only JSON")
    check.add_argument("--rehearse", action="store_true", help="run whole steps at full size, and count what they take")
    check.add_argument(
        "--imbalance",
        type=float,
        metavar="FACTOR",
        help="the busiest EP rank's load; default: cluster.expert_imbalance",
    )
    check.add_argument("--pipeline-ranks", metavar="N,N", help="rehearse only these; default: all")
    add_row_options(check)
    plan.add_options(command("plan", "Predict step time and memory, and search for the best layout."))
    export = command("export", "Write a checkpoint as a Hugging Face folder.")
    export.add_argument("--checkpoint", type=Path, metavar="FOLDER", help="default: the newest in output.dir")
    export.add_argument("--to", type=Path, metavar="FOLDER", help="default: output.dir/hf, or dflash for a drafter")
    export.add_argument(
        "--source", type=Path, metavar="FOLDER", help="where the run's first source is, if it has moved"
    )
    export.add_argument("--workers", type=int, metavar="N", help="at most N processes; default: two a core, up to 16")
    export.add_argument("--adapter", action="store_true", help="a PEFT adapter, by default to output.dir/adapter")
    export.add_argument("--overwrite", action="store_true", help="replace another run's export, or a later one")
    export.add_argument(
        "--rounded", action="store_true", help="write frozen tensors as the run held them, without an fp32 source"
    )
    description = "Write a checkpoint of Megatron-LM or verl as a Hugging Face folder."
    export_megatron.add_options(commands.add_parser("export-megatron", help=description, description=description))
    for name, description in (
        ("generate", "Decode prompts, speculatively, on the run's layout."),
        ("eval", "Decode as `generate` does, and measure accuracy, acceptance length and speed."),
    ):
        command(name, description).add_argument("--json", action="store_true", help="print only JSON")
    prepare.add_options(
        command("prepare", "Tokenise the data ahead of time, show samples, or write Megatron's .bin and .idx.")
    )
    description = "Check that training on this node gives transformers' numbers, on small models or on your own."
    gpu_check.add_options(commands.add_parser("gpu-check", help=description, description=description))
    return parser


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    arguments, unparsed = parser.parse_known_args(words)
    if "overrides" in arguments:
        flags = [word for word in unparsed if word.startswith("-")]
        if flags:
            parser.error(f"unknown option {flags[0]}. Settings are given as section.key=value.")
        arguments.overrides = [*arguments.overrides, *unparsed]  # argparse leaves those that follow an option.
    elif unparsed:
        parser.error(f"{arguments.command} takes no {unparsed[0]}. See `mcore-qwen35 {arguments.command} --help`.")
    return arguments


def run_command(words: Sequence[str]) -> int:
    """Runs a command line, given without the program's name, and returns its exit status.

    A command is the `run` of its module. Besides its options, its arguments hold `words`, with which it can start
    ranks, and `failure_context`, which it keeps up to date for the report of a failure.
    """
    arguments = _parse(words)
    context = FailureContext()
    arguments.words = words
    arguments.failure_context = context
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    show_notes()
    try:
        module = importlib.import_module(f"mcore_qwen35.cli.{arguments.command.replace('-', '_')}")
        status: int = module.run(arguments)
    except UnknownKeysError as error:
        if arguments.command in ("train", "check"):
            error.lines += _unknown_to_megatron(error.document)
        return report_failure(error, context)
    except (Exception, KeyboardInterrupt) as error:
        return report_failure(error, context)
    return status


def _unknown_to_megatron(document: dict[str, Any]) -> list[str]:
    """Megatron takes seconds to import, so it is asked only if `optimizer:` has keys that may be ours, misspelt."""
    optimizer = document["optimizer"] if isinstance(document.get("optimizer"), dict) else {}
    if optimizer.keys() <= OptimizerSection.model_fields.keys():
        return []
    from mcore_qwen35.compat.device import start_meta

    start_meta(with_transformer_engine=False)
    from mcore_qwen35.trainer.megatron_config import unknown_keys

    return unknown_keys(document)


def main() -> NoReturn:
    exit_with(run_command(sys.argv[1:]))


def exit_with(status: int) -> NoReturn:
    """Ends the process, at once if it failed and may have joined a process group."""
    if status and "torch" in sys.modules:
        # An orderly exit would wait for collectives that the other ranks will never join.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)
