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
_MOST_SAMPLED_ROWS = 64


def settle_by_measuring(run: Run, samples: Sequences | None, device: torch.device) -> Run:
    """Returns the run with its `auto` keys settled. All ranks call it, before the model is built.

    Args:
        samples: The training data, whose first rows give the supervised share and the documents' length.
    """
    if not samples or not run.train_iters:
        chosen = auto.with_choice(run, str(run.placement.layout), "last")
        # A later launch that does train must choose for itself.
        return replace(auto.announce(chosen, "since nothing trains", note), chosen=())
    rows = _rows_like(samples, run.config.data.seq_length, run.config.data.packing)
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


def _rows_like(samples: Sequences, seq_length: int, packing: bool) -> Rows:
    """Describes the run's first rows."""
    count = min(len(samples), max(1, _SAMPLED_TOKENS // seq_length), _MOST_SAMPLED_ROWS)
    batch = samples.batch(range(count), True)
    supervised = max(float((batch.labels != IGNORE).mean()), 0.01)
    if not packing:
        return Rows(supervised=supervised, document_length=None)
    # Attention's cost goes by the length of the mean token's document, which is above the mean document's.
    lengths = np.array([length for row in batch.lengths for length in row])
    return Rows(supervised=supervised, document_length=round(float((lengths**2).sum() / lengths.sum())))
