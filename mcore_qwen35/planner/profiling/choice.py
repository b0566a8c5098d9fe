"""`auto` in `train`: the ranks measure together, and all take the first rank's choice."""

from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist

from mcore_qwen35.console import global_rank, note
from mcore_qwen35.planner import auto
from mcore_qwen35.planner.costs.workload import Rows
from mcore_qwen35.planner.profiling.profile import profile
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.data.datasets import Sequences
from mcore_qwen35.trainer.data.token_rows import IGNORE
from mcore_qwen35.weights.files import write_whole

COSTS = "costs.json"
_SAMPLED_TOKENS = 2**18


def settle_by_measuring(run: Run, samples: Sequences | None, device: torch.device) -> Run:
    if not samples or not run.train_iters:
        chosen = auto.with_choice(run, str(run.placement.layout), "last")
        # A later launch that does train must choose for itself.
        return replace(auto.announce(chosen, "since nothing trains", note), chosen=())
    rows = _rows_like(samples, run)
    measured = profile(run, rows, device)
    if global_rank() == 0:
        write_whole(run.output_dir / COSTS, measured.model_dump_json(indent=2) + "\n")
    costs_of = auto.costs_for_any_sizes(measured, run.config.cluster.device, rows)
    # The memory is that of the device measured, whichever the config names.
    choice = list(auto.choose(run.varied({"cluster.device": None}), costs_of, note))
    # Nodes that round differently could break a tie differently.
    dist.broadcast_object_list(choice, src=0)
    layout, loss_stage, why = choice
    return auto.announce(auto.with_choice(run, layout, loss_stage), why, note)


def _rows_like(samples: Sequences, run: Run) -> Rows:
    """Describes the run's first rows. A token's document is on average longer than the average document."""
    batch = samples.batch(range(min(len(samples), max(1, _SAMPLED_TOKENS // run.config.data.seq_length), 64)), True)
    lengths = np.array([length for row in batch.lengths for length in row])
    return Rows(
        supervised=max(float((batch.labels != IGNORE).mean()), 0.01),
        document_length=round(float((lengths**2).sum() / lengths.sum())) if run.config.data.packing else None,
    )
