"""Checks that a host tells every stage of the same documents.

A stage that is given no `packed_seq_params` can't see that the row is packed, and would run across its documents. The
host's schedule fixes the shape of the pipeline's tensor, so each stage leaves a digest for the next in the process
group's store. It is there before the tensor is sent, so no stage ever waits for one.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence

import torch.distributed as dist

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import StagePlan

_ABSENT = "absent"  # The stage before has not run: the host is trying this stage alone.
# Micro-batches so far, by pipeline group and stage. All models share the count, as they share the group's transfers.
_passes: Counter[tuple[str, int]] = Counter()


def require_same_documents(spans: Sequence[int], plan: StagePlan, pipeline: dist.ProcessGroup) -> None:
    """`spans` are the lengths of a micro-batch's documents and runs of padding. Call it once for each micro-batch."""
    if pipeline.size() == 1:
        return
    store = pipeline.get_group_store()
    _passes[pipeline.group_name, plan.index] += 1
    number = _passes[pipeline.group_name, plan.index]
    digest = hashlib.sha256(repr(list(spans)).encode()).hexdigest()
    if not plan.embeds_input:
        key = f"mcore_qwen35/documents/{plan.index}/{number}"
        earlier = store.compare_set(key, "", _ABSENT).decode()
        store.delete_key(key)
        if earlier not in (digest, _ABSENT):
            raise UserError(
                f"Stages {plan.index - 1} and {plan.index} of the layout were given different packed_seq_params for "
                "one micro-batch, or one of them was given none. Pass the same on every stage."
            )
    if not plan.has_loss:
        key = f"mcore_qwen35/documents/{plan.index + 1}/{number}"
        store.set(key, digest)
        store.check([key])  # `set` doesn't wait for the server, and this does.
