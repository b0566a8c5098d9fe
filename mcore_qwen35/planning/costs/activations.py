"""Estimates of the bytes that each part saves for its backward pass, and of those that it needs only briefly.

They follow the tensors that `model/` and `kernels/` save. The `torch` backend's are tested against measurements;
the fused kernels' are read from Transformer Engine's and flash-linear-attention's sources.
"""

from typing import NamedTuple

from mcore_qwen35.planning.costs.shapes import Block, Widths
from mcore_qwen35.planning.costs.workload import Workload

_CHUNK = 64  # of the delta rule, in either implementation
_BLOCK_LOGITS = {False: 2**22, True: 2**29}  # that the fused loss holds at a time, on a CPU and on a GPU


class Bytes(NamedTuple):
    kept: float
    workspace: float


def block_bytes(work: Workload, block: Block) -> Bytes:
    """Every block keeps its input and the norm of it."""
    inside = {"gdn": _gdn, "attention": _attention, "mlp": _mlp, "join": _join}[block](work)
    in_norm = 2 * work.state_bytes * 4 / work.itemsize
    return Bytes(2 * work.state_bytes + inside.kept, work.state_bytes + max(in_norm, inside.workspace))


def later_step_bytes(work: Workload) -> float:
    """Returns what a later draft step's attention keeps besides, with a key and value for each query head."""
    return 7 * Widths.of(work.model).queries / work.tp * work.tokens * work.itemsize


def _gdn(work: Workload) -> Bytes:
    model, width, size = work.model, Widths.of(work.model), work.itemsize
    heads, keys, values = model.linear_num_value_heads, width.gdn_keys, width.gdn_values
    states = values * model.linear_key_head_dim / _CHUNK
    # The projection's output, the delta rule's output, and the gated norm of that.
    kept: float = size * (2 * keys + 4 * values + 2 * heads)
    if work.backend == "torch":
        convolved = 2 * keys + (values if size == 4 else 0)
        kept += 4 * (convolved + 2 * keys + 2 * values + heads * _CHUNK + states)
        brief = 4 * (states + 5 * heads * _CHUNK + 5 * values)
    else:
        kept += size * (2 * heads * model.linear_key_head_dim + values + heads * _CHUNK)
        brief = size * (2 * states + 6 * values)
    return Bytes(*(amount * work.tokens / work.tp for amount in (kept, brief)))


def _attention(work: Workload) -> Bytes:
    width, size = Widths.of(work.model), work.itemsize
    queries, keys = width.queries / work.tp, max(width.keys / work.tp, work.model.head_dim)
    # The projection's output; the queries before their norm; what attention reads and writes; its gate and the product.
    kept = size * (2 * (queries + keys) + queries + (queries + 2 * keys) + 3 * queries) + 4 * queries
    return Bytes(kept * work.tokens, 4 * 3 * queries * work.tokens)


def _mlp(work: Workload) -> Bytes:
    model, size = work.model, work.itemsize
    width = Widths.of(model).mlp / work.tp * work.tokens * size
    # Gate, up and their product; without the fused SwiGLU, also the two factors.
    kept = (5 if work.backend == "torch" else 3) * width
    if not model.experts:
        return Bytes(kept, 2 * width)
    routed = work.own_tokens * model.experts.num_experts_per_tok * size
    inputs, inner = routed * model.hidden_size * work.etp, routed * model.experts.moe_intermediate_size
    router = work.own_tokens * model.experts.num_experts * 8
    return Bytes(kept + work.state_bytes + router + inputs + 3 * inner, 2.5 * inputs)


def _join(work: Workload) -> Bytes:
    """It keeps the embeddings, their norm, and the state before the head's last norm."""
    return Bytes(3 * work.state_bytes, 0)


def loss_bytes(work: Workload, terms: int, taught: bool, table_gradients: int, on_gpu: bool) -> Bytes:
    """The fused loss keeps its gradients in place of the logits: the projection's in fp32."""
    size, columns = work.itemsize, work.model.vocab_size // work.tp
    rows = terms * work.tokens * work.rows.supervised
    states = rows * work.model.hidden_size * size
    block = min(rows, max(1, _BLOCK_LOGITS[on_gpu] // columns // 128) * 128) * columns
    # The GPU's kernel works in place, and the CPU's on copies in fp32.
    logits = block * (size * (1 + taught) if on_gpu else size + (4 if size < 4 else 0) + 8 * taught)
    narrowed = work.table_size * size if table_gradients and size < 4 else 0
    return Bytes(
        terms * work.state_bytes + states + 4 * work.table_size * table_gradients, 2 * states + logits + narrowed
    )
