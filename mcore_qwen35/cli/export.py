"""`mcore-qwen35 export`"""

from argparse import Namespace
from pathlib import Path

from mcore_qwen35.config.checkpoint_folder import find_checkpoint
from mcore_qwen35.config.loading import load_config
from mcore_qwen35.errors import UserError
from mcore_qwen35.runtime.launch import global_rank
from mcore_qwen35.training.console import note, progress_bar, say
from mcore_qwen35.training.output_folder import EXPORT


def run(arguments: Namespace) -> int:
    output_dir = load_config(arguments.config, arguments.overrides).output.dir
    assert output_dir
    if global_rank() == 0:
        export_newest(arguments.checkpoint or output_dir, arguments.to or output_dir / EXPORT, arguments.source)
    return 0


def export_newest(place: Path, destination: Path, source: Path | None = None) -> None:
    """`place` is a checkpoint or a run's folder."""
    checkpoint = find_checkpoint(place, "export", note)
    if checkpoint is None:
        raise UserError(
            f"{place} holds no checkpoint to export. To convert model.path as it is, run `train` with "
            "train.train_iters=0 output.export=true."
        )
    from mcore_qwen35.weights.export import export

    export(checkpoint, destination, progress_bar, source)
    say(f"Exported {checkpoint.folder} to {destination}")
