"""`capture`, on one rank: plans the store, and writes this rank's share of the shards that it lacks."""

import contextlib
import hashlib
import math
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.bridge.bridge import Bridge
from mcore_qwen35.compat.packages import choose_backend
from mcore_qwen35.console import global_rank, progress_bar, say
from mcore_qwen35.errors import UserError
from mcore_qwen35.layout.placement import HIDDEN
from mcore_qwen35.trainer.checkpoint.start import initial_weights
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.data.chat.tokenizer import tokenizer_digest
from mcore_qwen35.trainer.data.datasets import Datasets
from mcore_qwen35.trainer.gpu.kernel_check import check_kernels
from mcore_qwen35.trainer.groups import create_groups, first_to_differ, gathered, host_group, join_world
from mcore_qwen35.trainer.hidden_states.documents import Documents, template_of
from mcore_qwen35.trainer.hidden_states.sizes import Capture
from mcore_qwen35.trainer.hidden_states.slices import SlicedTrunk, packed
from mcore_qwen35.trainer.hidden_states.store import (
    INDEX,
    MANIFEST,
    PARTIAL,
    Manifest,
    ShardWriter,
    Store,
    begin_store,
    index_bytes,
    read_manifest,
)
from mcore_qwen35.trainer.megatron_config import attention_kernel_of, transformer_config
from mcore_qwen35.trainer.runtime.barrier import ProgressBarrier
from mcore_qwen35.trainer.runtime.failures.causes import in_units
from mcore_qwen35.trainer.runtime.failures.record import FailureContext
from mcore_qwen35.trainer.runtime.failures.watch import watching
from mcore_qwen35.trainer.runtime.privacy import keep_as_private_as_each
from mcore_qwen35.weights.checkpoint.trunk import trunk_of
from mcore_qwen35.weights.files import sync

LOCK = ".lock"
_MOST_SHARD_TOKENS = 2**18
_WANTED_SHARDS = 256  # so that many ranks can share a small store
_MOST_HOST_BYTES = 4 * 2**30  # that a rank on the CPU counts on beyond its two layers
_MOST_PENDING_WRITES = 4


def capture(
    job: Run, data: Datasets, folder: Path, wave_tokens: int | None, device: torch.device, context: FailureContext
) -> None:
    """Joins the other ranks, and completes the store in `folder`. The first rank must hold its lock.

    Args:
        job: What `drafters_run` returned.
        wave_tokens: How many tokens pass through each layer in turn. By default, as many as the device has room for.
        context: Is kept up to date for the report of a failure.
    """
    plan = Capture.of(job)
    run = plan.run
    config = transformer_config(run, choose_backend(run.config.model.backend, device.type), device.type)
    weights = initial_weights(run, config.init_method_std, config.embedding_init_method_std, say)
    documents = Documents.of(data, job.config.data)
    index = index_bytes(documents.keys, documents.lengths, _shard_bounds(documents.lengths, plan.microbatch_tokens))
    manifest = _describe(job, plan, trunk_of(run.source.checkpoint, weights.origin).fingerprint, documents, index)

    cluster = run.config.cluster
    timeout_minutes = cluster.distributed_timeout_minutes
    join_world(device, timeout_minutes)
    group = host_group(timeout_minutes)
    with contextlib.closing(weights), watching(group, context, cluster.heartbeat_timeout_seconds, timeout_minutes * 60):
        barrier = ProgressBarrier(group, timeout_minutes, context)
        other_rank = first_to_differ(manifest.seed, group)
        if other_rank:
            raise UserError(f"Rank {other_rank} found other weights or data than rank 0. All nodes must share them.")
        missing: list[int] = []
        with barrier.after(f"Preparing {folder}"):
            if global_rank() == 0:
                missing = _prepare_folder(folder, manifest, index, run, documents)
        own_shards = gathered(missing, group)[0][group.rank() :: group.size()]

        create_groups(run)
        with barrier.after("The capture"):
            if own_shards:
                if device.type == "cuda":
                    attention_kernel_of(run, config, device)
                if run.config.train.check_kernels:
                    check_kernels(run, config, device)
                bridge = Bridge(run.description, config)
                with contextlib.closing(SlicedTrunk(bridge, weights, plan.target_layers)) as trunk:
                    wave_tokens = wave_tokens or plan.wave_tokens(_memory_bytes(plan, device))
                    writer = _Writer(Store(folder), documents, bridge, trunk, plan.microbatch_tokens)
                    writer.write(own_shards, wave_tokens)
    dist.barrier(group)
    dist.destroy_process_group()
    say(f"{folder} is whole. Train from it with data.hidden_states={folder}")


def require_own_folder(folder: Path) -> None:
    """Refuses a folder that is no store, and holds anything but what a capture writes before its manifest."""
    if not folder.is_dir() or (folder / MANIFEST).exists():
        return
    names = sorted(path.name for path in folder.iterdir())
    foreign = names
    if LOCK in names:  # A capture makes it before any other file.
        foreign = [name for name in names if name not in (LOCK, INDEX) and not name.startswith(MANIFEST)]
    if foreign:
        raise UserError(f"--to: {folder} holds {foreign[0]} and no {MANIFEST}. Choose an empty or a new folder.")


def _runs_of(sizes: Sequence[int], limit: int) -> list[range]:
    """Cuts the items into consecutive runs whose sizes add up to at most `limit`. A larger item is a run by itself."""
    runs = []
    first = 0
    total = 0
    for number, size in enumerate(sizes):
        if total and total + size > limit:
            runs.append(range(first, number))
            first = number
            total = 0
        total += size
    return [*runs, range(first, len(sizes))]


def _shard_bounds(lengths: np.ndarray, microbatch_tokens: int) -> list[int]:
    """They depend on the data alone. No micro-batch spans two shards, so no count of ranks changes a store's bytes."""
    wanted_tokens = min(int(lengths.sum()) // _WANTED_SHARDS, _MOST_SHARD_TOKENS)
    microbatches_in_shard = max(1, wanted_tokens // microbatch_tokens)
    microbatches = _runs_of(lengths.tolist(), microbatch_tokens)
    return [*(documents.start for documents in microbatches[::microbatches_in_shard]), len(lengths)]


def _describe(job: Run, plan: Capture, trunk: str, documents: Documents, index: bytes) -> Manifest:
    data = job.config.data
    return Manifest(
        model=job.source.name,
        trunk=trunk,
        architecture=job.architecture.model_dump(mode="json"),
        tokenizer=tokenizer_digest(job.tokenizer_folder()),
        chat_template=template_of(job),
        seq_length=data.seq_length,
        packing=data.packing,
        dtype=job.config.model.dtype,
        tensors=plan.names,
        documents=len(documents),
        tokens=int(documents.lengths.sum()),
        index_sha256=hashlib.sha256(index).hexdigest(),
    )


def _prepare_folder(folder: Path, manifest: Manifest, index: bytes, run: Run, documents: Documents) -> list[int]:
    """Begins the store, or checks that it is this capture's. Returns the missing shards, once they are known to fit."""
    is_resumed = (folder / MANIFEST).exists()
    if is_resumed:
        _require_same_capture(folder, manifest, run)
        if not (folder / INDEX).exists():
            begin_store(folder, read_manifest(folder), index)
    for path in folder.glob(f"*{PARTIAL}"):
        path.unlink()

    bytes_per_token = len(manifest.tensors) * run.architecture.hidden_size * getattr(torch, manifest.dtype).itemsize
    say(
        f"The store holds {', '.join(manifest.tensors)} for {manifest.tokens:,} tokens in {manifest.documents:,} "
        f"documents: {in_units(manifest.tokens * bytes_per_token)}"
    )
    if not is_resumed:
        _require_room(folder, manifest.tokens * bytes_per_token + len(index))
        keep_as_private_as_each(folder, [corpus.location.files for corpus in documents.corpora])
        begin_store(folder, manifest, index)
    store = Store(folder)
    store.check_headers()
    missing = store.missing_shards()
    if is_resumed and missing:
        say(f"Resuming: {store.num_shards - len(missing):,} of its {store.num_shards:,} shards are written")
        _require_room(folder, bytes_per_token * sum(store.tokens_of(store.documents_of(shard)) for shard in missing))
    return missing


def _require_same_capture(folder: Path, wanted: Manifest, run: Run) -> None:
    found = read_manifest(folder)
    other_model = found.other_model(wanted.trunk, run.architecture)
    if other_model:
        problem = f"the states of {found.model}, {other_model}"
    elif found.tensors != wanted.tensors:
        problem = f"{', '.join(found.tensors)}, and this run's drafter reads {', '.join(wanted.tensors)}"
    elif found.dtype != wanted.dtype:
        problem = f"{found.dtype} states, and model.dtype is {wanted.dtype}"
    elif found.index_sha256 != wanted.index_sha256:
        problem = "the states of other data, or of data that was tokenised or cut in another way"
    else:
        return
    raise UserError(f"--to: {folder} holds {problem}. Choose another folder, or delete that one.")


def _require_room(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"--to: the capture needs {in_units(needed)} more in {folder}, which has {in_units(free)} free. "
            "Make room, choose another folder, or capture less data."
        )


def _memory_bytes(plan: Capture, device: torch.device) -> float:
    limit_gib = plan.run.config.cluster.memory_limit_gib
    if limit_gib:
        return limit_gib * 2**30
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return min(psutil.virtual_memory().available / plan.run.sizes.world, 2 * plan.layer_bytes + _MOST_HOST_BYTES)


class _Writer:
    """Runs shards through the trunk, a wave of them at a time, and writes their states on a thread of its own."""

    def __init__(
        self, store: Store, documents: Documents, bridge: Bridge, trunk: SlicedTrunk, microbatch_tokens: int
    ) -> None:
        self._store = store
        self._documents = documents
        self._bridge = bridge
        self._trunk = trunk
        self._microbatch_tokens = microbatch_tokens

    def write(self, shards: list[int], wave_tokens: int) -> None:
        sizes = [self._store.tokens_of(self._store.documents_of(shard)) for shard in shards]
        waves = _runs_of(sizes, wave_tokens)
        say(f"Waves on the first rank: {len(waves):,}, of up to {wave_tokens:,} tokens. Each reads the model once")
        with progress_bar("Capturing", sum(sizes) * len(self._trunk.slices)) as advance:
            for wave in waves:
                self._write_wave(shards[wave.start : wave.stop], advance)

    def _microbatches_of(self, shard: int) -> Iterator[range]:
        """Yields the numbers of each micro-batch's documents."""
        documents = self._store.documents_of(shard)
        lengths = self._documents.lengths[documents.start : documents.stop].tolist()
        for run in _runs_of(lengths, self._microbatch_tokens):
            yield documents[run.start : run.stop]

    def _write_wave(self, shards: list[int], advance: Callable[[int], None]) -> None:
        documents = self._documents
        files = {shard: ShardWriter(self._store, shard) for shard in shards}
        contents = [(shard, numbers) for shard in shards for numbers in self._microbatches_of(shard)]
        wave = []
        for _, numbers in contents:
            tokens = np.concatenate([documents.tokens(number) for number in numbers], dtype=np.int64)
            lengths = documents.lengths[numbers.start : numbers.stop].tolist()
            wave.append(packed(self._bridge, torch.from_numpy(tokens), lengths))

        def write(earlier: Future[None] | None, microbatch: int, name: str, states: Tensor) -> None:
            if earlier:
                earlier.result()  # After a failed write, no shard may be given its name.
            shard, numbers = contents[microbatch]
            self._require_finite(name, numbers, states)
            files[shard].write(name, numbers, documents.keys[numbers.start : numbers.stop].tolist(), states)
            ends_shard = numbers.stop == self._store.documents_of(shard).stop
            if name == HIDDEN and ends_shard:  # The final hidden state is the last to be made.
                files[shard].finish()

        pending: deque[Future[None]] = deque()
        with ThreadPoolExecutor(1, "states") as thread:

            def keep(microbatch: int, name: str, states: Tensor) -> None:
                earlier = pending[-1] if pending else None
                pending.append(thread.submit(write, earlier, microbatch, name, states.cpu()))
                if len(pending) > _MOST_PENDING_WRITES:
                    pending.popleft().result()

            self._trunk.run(wave, keep, advance)
            pending[-1].result()
        sync(self._store.folder)

    def _require_finite(self, name: str, numbers: range, states: Tensor) -> None:
        if all(math.isfinite(extreme) for extreme in states.aminmax()):
            return
        first_row = int((~states.isfinite().all(dim=1)).nonzero()[0])
        ends = np.cumsum(self._documents.lengths[numbers.start : numbers.stop])
        document = numbers[int(ends.searchsorted(first_row, side="right"))]
        raise UserError(
            f"The model's {name} holds a NaN or an infinity for {self._documents.name(document)}. "
            "Take that row out of the data, or try model.dtype: float32, and capture to a new folder."
        )
