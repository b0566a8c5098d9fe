"""`mcore-qwen35 export`"""

from argparse import Namespace
from pathlib import Path

from mcore_qwen35.console import global_rank, note, progress_bar, say
from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.loading import load_config
from mcore_qwen35.trainer.output_folder import ADAPTER, EXPORT
from mcore_qwen35.weights.export.folder import IfTaken
from mcore_qwen35.weights.sources.checkpoints import Checkpoint, find_checkpoint


def run(arguments: Namespace) -> int:
    if arguments.workers is not None and arguments.workers < 1:
        raise UserError(f"--workers must be at least 1, and is {arguments.workers}.")
    output_dir = load_config(arguments.config, arguments.overrides).output.dir
    assert output_dir
    if global_rank() > 0:
        return 0
    place = arguments.checkpoint or output_dir
    checkpoint = find_checkpoint(place, "export")
    if not checkpoint:
        raise UserError(
            f"{place} holds no checkpoint to export. To convert model.path as it is, run `train` with "
            "train.train_iters=0 output.export=true."
        )
    folder_name = ADAPTER if arguments.adapter else _usual_folder(checkpoint)
    _export(
        checkpoint,
        arguments.to or output_dir / folder_name,
        as_adapter=arguments.adapter,
        if_taken="replace" if arguments.overwrite else "refuse",
        workers=arguments.workers,
        source=arguments.source,
        accept_rounding=arguments.rounded,
    )
    return 0


def export_finished(checkpoint: Checkpoint, output_dir: Path) -> None:
    """Carries out `output.export`: writes the model or drafter, and after LoRA the PEFT adapter too."""
    from mcore_qwen35.weights.export.adapter import why_no_adapter

    reason = why_no_adapter(checkpoint)
    if not reason:
        _export(checkpoint, output_dir / ADAPTER, as_adapter=True, if_taken="set_aside")
    elif checkpoint.trainable.language_model == "lora":
        note(f"No PEFT adapter is written: {reason}.")
    _export(checkpoint, output_dir / _usual_folder(checkpoint), as_adapter=False, if_taken="set_aside")


def _usual_folder(checkpoint: Checkpoint) -> str:
    return checkpoint.trainable.drafter or EXPORT


def _export(
    checkpoint: Checkpoint,
    destination: Path,
    as_adapter: bool,
    if_taken: IfTaken,
    workers: int | None = None,
    source: Path | None = None,
    accept_rounding: bool = False,
) -> None:
    from mcore_qwen35.weights.drafters.files import export_drafter
    from mcore_qwen35.weights.export.adapter import export_adapter
    from mcore_qwen35.weights.export.checkpoint import export

    if as_adapter:
        export_adapter(checkpoint, destination, source, if_taken, accept_rounding)
    elif checkpoint.trainable.drafter:
        export_drafter(checkpoint, checkpoint.trainable.drafter, destination, if_taken)
    else:
        export(checkpoint, destination, progress_bar, source, workers, if_taken, accept_rounding)
    say(f"Exported {checkpoint.folder} to {destination}")
