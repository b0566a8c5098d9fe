"""`mcore-qwen35 export-megatron`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mcore_qwen35.console import global_rank, progress_bar, say
from mcore_qwen35.weights.export.folder import IfTaken
from mcore_qwen35.weights.sources.models import locate_model


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="FOLDER", help="one step's, or the run's for its newest")
    parser.add_argument("--source", required=True, metavar="MODEL", help="the model that the run began from")
    parser.add_argument("--to", required=True, type=Path, metavar="FOLDER")
    parser.add_argument("--overwrite", action="store_true", help="replace another checkpoint's export")


def run(arguments: Namespace) -> int:
    from mcore_qwen35.weights.export.megatron import export_shards, find_shards
    from mcore_qwen35.weights.export.tasks import default_workers

    if global_rank() > 0:
        return 0
    folder = find_shards(arguments.checkpoint)
    source = locate_model(arguments.source, key="--source")
    if_taken: IfTaken = "replace" if arguments.overwrite else "refuse"
    export_shards(folder, source, arguments.to, progress_bar, default_workers(), if_taken)
    say(f"Exported {folder} to {arguments.to}")
    return 0
