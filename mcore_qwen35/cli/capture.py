"""`mcore-qwen35 capture`"""

import contextlib
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from mcore_qwen35.console import global_rank, launched_ranks, note
from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.cuda_environment import set_cuda_environment
from mcore_qwen35.trainer.config.hidden_states import NO_IMAGES
from mcore_qwen35.trainer.config.loading import load_config
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.hidden_states.sizes import TRUNK_SETTINGS, drafters_run
from mcore_qwen35.trainer.runtime.failures.record import FailureContext
from mcore_qwen35.trainer.runtime.hub_store import share_hub_calls
from mcore_qwen35.trainer.runtime.launch import check_local_ranks, run_command_on_ranks
from mcore_qwen35.weights.files import sole_writer
from mcore_qwen35.weights.sources.hub import pass_answers_to_ranks

if TYPE_CHECKING:
    from mcore_qwen35.trainer.data.datasets import Datasets

_OUT_OF_MEMORY = "It holds two layers, and the states of the tokens that pass through them. Lower --wave-tokens."


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--to", type=Path, metavar="FOLDER", help="default: data.hidden_states")
    parser.add_argument(
        "--wave-tokens",
        type=int,
        metavar="N",
        help="tokens that pass through each layer in turn; default: as many as the device has room for",
    )
    parser.add_argument("--rehearse", action="store_true", help="only count a rank's memory, with no weights or data")


def run(arguments: Namespace) -> int:
    """Captures as one rank, or starts the ranks if no launcher has."""
    if arguments.wave_tokens is not None and arguments.wave_tokens < 1:
        raise UserError(f"--wave-tokens must be at least 1, and is {arguments.wave_tokens}.")
    share_hub_calls()
    config = load_config(arguments.config, arguments.overrides)
    folder = arguments.to.expanduser() if arguments.to else config.data.hidden_states
    if not folder and not arguments.rehearse:
        raise UserError("capture needs a folder for the store. Give --to, or set data.hidden_states.")
    job = drafters_run(config, folder or Path(), launched_ranks())
    if arguments.rehearse:
        from mcore_qwen35.planner.hidden_states.rehearsal import rehearse_capture

        rehearse_capture(job, arguments.wave_tokens)
        return 0
    assert folder
    set_cuda_environment(job.config)
    if launched_ranks() or job.sizes.world == 1:
        unused = [f"megatron.{name}" for name in config.megatron if name not in TRUNK_SETTINGS]
        if unused:
            note(f"The capture runs the model as it is served, without {', '.join(unused)}.")
        _capture_on_this_rank(job, folder, arguments.wave_tokens, arguments.failure_context)
        return 0
    check_local_ranks(job.sizes.world)
    _open_data(job)  # It is tokenised once, and its faults are reported before any rank starts.
    pass_answers_to_ranks()
    return run_command_on_ranks(arguments.words, job.sizes.world)


def _open_data(job: Run) -> "Datasets":
    from mcore_qwen35.trainer.data.datasets import open_datasets

    if job.config.data.train is None:
        raise UserError("data.train is missing. Name the data whose hidden states are to be stored.")
    data = open_datasets(job)
    if data.has_images:
        raise UserError(NO_IMAGES)
    return data


def _capture_on_this_rank(job: Run, folder: Path, wave_tokens: int | None, context: FailureContext) -> None:
    data = _open_data(job)
    from mcore_qwen35.compat.device import start_device

    device = start_device()
    from mcore_qwen35.trainer.hidden_states.capture import LOCK, capture, require_own_folder

    require_own_folder(folder)
    context.explain_memory = lambda on_gpu, held: _OUT_OF_MEMORY
    with sole_writer(folder / LOCK, "--to") if global_rank() == 0 else contextlib.nullcontext():
        capture(job, data, folder, wave_tokens, device, context)
