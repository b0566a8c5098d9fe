"""`mcore-qwen35 train`"""

import contextlib
from argparse import Namespace

from mcore_qwen35.config.checkpoint_folder import newest_checkpoint
from mcore_qwen35.config.loading import load_config
from mcore_qwen35.config.resuming import check_resume
from mcore_qwen35.config.run import resolve_run
from mcore_qwen35.data.datasets import open_datasets
from mcore_qwen35.errors import UserError
from mcore_qwen35.runtime.launch import global_rank, launched_ranks, run_local_ranks
from mcore_qwen35.training.console import note
from mcore_qwen35.training.metrics import check_loggers
from mcore_qwen35.training.output_folder import claimed

MAX_LOCAL_RANKS = 16


def run(arguments: Namespace) -> int:
    job = resolve_run(load_config(arguments.config, arguments.overrides), launched_ranks())
    check_loggers(job)
    starts_ranks = launched_ranks() is None and job.sizes.world > 1
    if starts_ranks and job.sizes.world > MAX_LOCAL_RANKS:
        raise UserError(
            f"This run needs {job.sizes.world} ranks, and without torchrun at most {MAX_LOCAL_RANKS} are started. "
            "Launch it with torchrun, or try it with `check`."
        )
    with claimed(job.output_dir) if global_rank() == 0 else contextlib.nullcontext():
        # Whatever needs no Megatron fails here, before any rank has spent seconds importing it.
        data = open_datasets(job)
        job = job.over(len(data.train or ()))
        resumed = newest_checkpoint(job.output_dir, (lambda line: None) if starts_ranks else note)
        changes = check_resume(job, resumed, data.digest) if resumed else []
        if not starts_ranks:
            for line in changes:
                note(line)
            from mcore_qwen35.runtime.device import start_device

            device = start_device()
            from mcore_qwen35.training.loop import train

            status = train(job, data, resumed, device)
            if status == 0 and job.config.output.export and global_rank() == 0:
                from mcore_qwen35.cli.export import export_finished

                export_finished(job.output_dir)
            return status
    return run_local_ranks(
        ["-m", "mcore_qwen35", "train", "--", str(arguments.config), *arguments.overrides], job.sizes.world
    )
