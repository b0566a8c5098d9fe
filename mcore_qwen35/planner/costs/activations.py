"""Estimates of the bytes that each part saves for its backward pass, and of those that it needs only briefly.

They follow the tensors that the modules save. A CPU's are tested against measurements, and a GPU's against rehearsals.
"""

from typing import NamedTuple

from mcore_qwen35.model.architecture.shapes import Block, Widths
from mcore_qwen35.planner.costs.workload import Workload

_CHUNK = 64  # of the delta rule, in either implementation
_BLOCK_LOGITS = {False: 2**22, True: 2**29}  # that the fused loss holds at a time, on a CPU and on a GPU


class Bytes(NamedTuple):
    kept: float
    workspace: float


def block_bytes(work: Workload, block: Block, on_gpu: bool) -> Bytes:
    """Every block keeps its input and the norm of it."""
    inside = {"gdn": _gdn, "attention": _attention, "mlp": _mlp, "join": _join}[block](work, on_gpu)
    in_norm = 2 * work.state_bytes * 4 / work.itemsize
    return Bytes(
        2 * work.state_bytes + inside.kept, (1 + 2 * on_gpu) * work.state_bytes + max(in_norm, inside.workspace)
    )


def later_step_bytes(work: Workload) -> float:
    """Returns what a later draft step's attention keeps besides, with a key and value for each query head."""
    return 7 * Widths.of(work.model).queries / work.tp * work.tokens * work.itemsize


def _gdn(work: Workload, on_gpu: bool) -> Bytes:
    model, width, size = work.model, Widths.of(work.model), work.itemsize
    heads, keys, values = model.linear_num_value_heads, width.gdn_keys, width.gdn_values
    states = values * model.linear_key_head_dim / _CHUNK
    # The projection's output, the delta rule's output, and the gated norm of that.
    kept: float = size * (2 * keys + 4 * values + 2 * heads)
    if on_gpu and size == 2:  # flash-linear-attention's kernels
        kept += size * (2 * keys + values + heads * _CHUNK)
        brief = size * (2 * states + 8 * values)
    else:
        convolved = 2 * keys + (values if size == 4 else 0)
        kept += 4 * (convolved + 2 * keys + 2 * values + heads * _CHUNK + states)
        brief = 4 * (states + 5 * heads * _CHUNK + 5 * values)
    return Bytes(*(amount * work.tokens / work.tp for amount in (kept, brief)))


def _attention(work: Workload, on_gpu: bool) -> Bytes:
    width, size = Widths.of(work.model), work.itemsize
    queries, keys = width.queries / work.tp, max(width.keys / work.tp, work.model.head_dim)
    # The projection's output, what attention reads and writes, and the product with the gate.
    kept = size * (2 * (queries + keys) + (queries + 2 * keys) + 2 * queries)
    if work.cp > 1:  # Each CP rank attends with at least one KV head, and the output is traded back into a new tensor.
        kept += size * (queries + 2 * max(0, work.cp * work.model.head_dim - keys))
    if not on_gpu:  # The queries' norm and the gate are then not fused.
        kept += (2 * size + 4) * queries
    return Bytes(kept * work.tokens, 4 * 3 * queries * work.tokens)


def _mlp(work: Workload, on_gpu: bool) -> Bytes:
    model, size = work.model, work.itemsize
    width = Widths.of(model).mlp / work.tp * work.tokens * size
    # Gate, up and their product; without the fused SwiGLU, also the two factors.
    kept = (3 if on_gpu else 5) * width
    if not model.experts:
        return Bytes(kept, 2 * width)
    inputs, inner = routed_bytes(work)
    router = work.own_tokens * model.experts.num_experts * 8
    # A GPU's dispatcher sorts the tokens, exchanges them and sorts them again, each time into a new tensor.
    return Bytes(kept + work.state_bytes + router + inputs + 3 * inner, (4 if on_gpu else 2.5) * inputs)


def routed_bytes(work: Workload) -> tuple[int, int]:
    """Returns the bytes of the routed experts' inputs, and of their activation's outputs."""
    if not (experts := work.model.experts):
        return 0, 0
    routed = work.own_tokens * experts.num_experts_per_tok * work.itemsize
    return routed * work.model.hidden_size * work.etp, routed * experts.moe_intermediate_size


def _join(work: Workload, on_gpu: bool) -> Bytes:
    """It keeps the embeddings, their norm, and the state before the head's last norm."""
    return Bytes(3 * work.state_bytes, 0)


def _block_logits(work: Workload, rows: float, on_gpu: bool) -> float:
    columns = work.model.vocab_size // work.tp
    return min(rows, max(1, _BLOCK_LOGITS[on_gpu] // columns // 128) * 128) * columns


def logit_block_bytes(work: Workload, rows: float) -> float:
    """Returns the bytes of the logits that a GPU's fused loss holds at a time, for so many rows in all."""
    return _block_logits(work, rows, on_gpu=True) * work.itemsize


def loss_bytes(work: Workload, terms: int, taught: bool, table_gradients: int, on_gpu: bool) -> Bytes:
    """The fused loss keeps its gradients in place of the logits. The projection's goes into an fp32 `main_grad`."""
    table_gradients *= not work.fp32_gradients
    size = work.itemsize
    rows = terms * work.tokens * work.rows.supervised
    states = rows * work.model.hidden_size * size
    block = _block_logits(work, rows, on_gpu)
    # The GPU's kernel works in place, and the CPU's on copies in fp32.
    logits = block * (size * (1 + taught) if on_gpu else size + (4 if size < 4 else 0) + 8 * taught)
    narrowed = work.table_size * size if table_gradients and size < 4 else 0
    return Bytes(
        terms * work.state_bytes + states + 4 * work.table_size * table_gradients, 2 * states + logits + narrowed
    )


def module_bytes(work: Workload, block: Block) -> dict[str, float]:
    """Returns what a block keeps less on a GPU, for each name that `recompute_modules` or `offload_modules` takes."""
    width, size, state = Widths.of(work.model), work.itemsize * work.tokens / work.tp, work.state_bytes
    if block == "gdn":
        rule = 2 * width.gdn_keys + width.gdn_values + work.model.linear_num_value_heads * _CHUNK
        return {"qkv_linear": 2 * state, "core_attn": rule * size, "attn_proj": width.gdn_values * size}
    if block == "attention":
        return {
            "qkv_linear": 2 * state,
            "core_attn": (width.queries + 2 * width.keys) * size,
            "attn_proj": width.queries * size,
        }
    inputs, inner = routed_bytes(work)
    if block != "mlp" or not work.model.experts:
        return {}
    return {
        "mlp_norm": state,
        "layernorm": state,
        "shared_experts": 3 * width.mlp * size,
        "expert_fc1": inputs,
        "moe_act": inner,
    }
