"""Checksums of every byte of a source's tensors. They don't depend on how the source is sharded."""

import hashlib
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from mcore_qwen35.weights.hf.tensor_files import StoredTensor
from mcore_qwen35.weights.progress import note_progress

BLOCK_BYTES = 2**20
CRC_DIGITS = 8
_READERS = 8
Checksums = dict[str, str]  # by tensor: a CRC-32 in hexadecimal for each block


def block_crcs(raw: Tensor) -> str:
    return "".join(f"{zlib.crc32(block.numpy().data):08x}" for block in raw.split(BLOCK_BYTES))


def tensor_crcs(tensor: StoredTensor) -> str:
    crcs = []
    for start in range(0, tensor.num_bytes, BLOCK_BYTES):
        count = min(BLOCK_BYTES, tensor.num_bytes - start)
        crcs.append(block_crcs(tensor.read_bytes(start, count)))
    return "".join(crcs)


def share_of_checksums(tensors: Mapping[str, StoredTensor], rank: int = 0, ranks: int = 1) -> Checksums:
    """Returns the checksums of this rank's share of the tensors. Between them, the ranks read each tensor once."""
    largest_first = sorted(tensors, key=lambda name: (-tensors[name].num_bytes, name))
    names = largest_first[rank::ranks]
    checksums = {}
    with ThreadPoolExecutor(_READERS) as readers:
        results = readers.map(tensor_crcs, [tensors[name] for name in names])
        for name, crcs in zip(names, results, strict=True):
            checksums[name] = crcs
            note_progress()  # A listener hears only of its own thread's progress.
    return checksums


def combined(checksums: Checksums) -> str:
    """Returns one digest of many tensors' checksums."""
    return hashlib.sha256(repr(sorted(checksums.items())).encode()).hexdigest()
