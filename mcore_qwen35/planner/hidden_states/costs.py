"""The hours and the disk that a capture takes, and the hours of training from its store."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mcore_qwen35.planner.auto import DEFAULT_DEVICE, costs_for_any_sizes
from mcore_qwen35.planner.costs.workload import Rows
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.prediction import Prediction
from mcore_qwen35.planner.remedies import in_units
from mcore_qwen35.planner.throughput import throughput_of
from mcore_qwen35.trainer.hidden_states.sizes import Capture

DEFAULT_TOKENS = 10**9
# Both are assumed. All of a node's ranks read the same weights at about the same time, so the disk gives them once.
READ_BYTES_PER_SECOND = 2e9
WRITE_BYTES_PER_SECOND = 2e9
_HOUR = 3600


@dataclass(frozen=True)
class StoreCosts:
    """`plan --json` shows it under these names."""

    tokens: int
    store_bytes: int
    wave_tokens: int
    capture_hours: float
    capture_hours_reading: float  # for which a rank reads weights. It computes meanwhile.
    epoch_hours: float
    training_bytes_per_second: float  # that all ranks together read from the store


def device_bytes(capture: Capture) -> float:
    """Returns the memory from which a capture on the config's device would work out its wave."""
    cluster = capture.run.config.cluster
    return (cluster.memory_limit_gib or (cluster.device or DEFAULT_DEVICE).memory_gib) * 2**30


def store_costs(planner: Planner, training: Prediction, rows: Rows, tokens: int) -> StoreCosts:
    """Prices a capture of so many tokens on the ranks of `planner`'s run, which trains from stored states."""
    capture = Capture.of(planner.run)
    run = capture.run
    num_layers = run.architecture.num_layers
    trunk = Planner(run, costs_for_any_sizes(None, run.config.cluster.device, rows)(run))
    layer_seconds_per_token = trunk.pricing.layer_seconds / capture.microbatch_tokens

    own_tokens = tokens / run.sizes.world
    wave_tokens = capture.wave_tokens(device_bytes(capture))
    waves = math.ceil(own_tokens / wave_tokens)
    read_seconds = waves * num_layers * capture.layer_bytes / READ_BYTES_PER_SECOND
    compute_seconds = own_tokens * num_layers * layer_seconds_per_token
    # Only the layers whose outputs are stored write, so little of the writing has compute beside it.
    store_bytes = tokens * capture.stored_bytes
    nodes = math.ceil(run.sizes.world / (run.config.cluster.device or DEFAULT_DEVICE).linked_ranks)
    write_seconds = store_bytes / nodes / WRITE_BYTES_PER_SECOND

    tokens_per_second = throughput_of(planner, training).tokens_per_second
    return StoreCosts(
        tokens=tokens,
        store_bytes=store_bytes,
        wave_tokens=wave_tokens,
        capture_hours=(max(read_seconds, compute_seconds) + write_seconds) / _HOUR,
        capture_hours_reading=read_seconds / _HOUR,
        epoch_hours=tokens / tokens_per_second / _HOUR,
        training_bytes_per_second=tokens_per_second * capture.stored_bytes,
    )


def as_text(costs: StoreCosts) -> Iterator[str]:
    yield f"Stored hidden states, for {costs.tokens:,} tokens (--tokens gives another number):"
    yield f"  The store takes {in_units(costs.store_bytes)} of disk."
    yield (
        f"  The capture takes {costs.capture_hours:.3g} hours on as many GPUs, in waves of {costs.wave_tokens:,} "
        f"tokens. That assumes disks that read {READ_BYTES_PER_SECOND / 1e9:g} GB/s and write "
        f"{WRITE_BYTES_PER_SECOND / 1e9:g} GB/s on a node, and leaves out dequantising."
    )
    yield (
        f"  An epoch of training takes {costs.epoch_hours:.3g} hours, if the disk gives "
        f"{costs.training_bytes_per_second / 1e9:.2g} GB/s."
    )
    yield ""
