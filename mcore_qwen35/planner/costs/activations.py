"""Estimates of the bytes that each part saves for its backward pass, and of those that it needs only briefly.

They follow the tensors that the modules save. A CPU's are tested against measurements, and a GPU's against rehearsals.
"""

from typing import NamedTuple

from mcore_qwen35.model.architecture.shapes import Block, Widths
from mcore_qwen35.planner.costs.workload import Workload

_FP32 = 4  # bytes
_CHUNK = 64  # tokens in a chunk of the delta rule, in either implementation
# The logits that the fused loss holds at a time.
_LOGIT_BLOCK_ON_CPU = 2**22
_LOGIT_BLOCK_ON_GPU = 2**29


class Bytes(NamedTuple):
    kept: float  # from the forward pass to the backward pass
    workspace: float  # the most beyond those, during either pass


def block_bytes(work: Workload, block: Block, on_gpu: bool) -> Bytes:
    """Returns the activations of one block, with its input and the norm of that."""
    if block == "gdn":
        inside = _gdn(work, on_gpu)
    elif block == "attention":
        inside = _attention(work, on_gpu)
    elif block == "mlp":
        inside = _mlp(work, on_gpu)
    else:
        # The MTP head's join keeps the embeddings, their norm, and the hidden state before the head's last norm.
        inside = Bytes(3 * work.state_bytes, 0)

    input_and_norm = 2 * work.state_bytes
    norm_in_fp32 = 2 * work.state_bytes * _FP32 / work.itemsize
    temporary_states = 3 if on_gpu else 1
    workspace = temporary_states * work.state_bytes + max(norm_in_fp32, inside.workspace)
    return Bytes(input_and_norm + inside.kept, workspace)


def later_step_bytes(work: Workload) -> float:
    """Returns the extra bytes that attention keeps in a later draft step, with a key and value for each query head."""
    return 7 * Widths.of(work.model).queries / work.tp * work.tokens * work.itemsize


def _gdn(work: Workload, on_gpu: bool) -> Bytes:
    # All of these are for one token, before the split over TP.
    width = Widths.of(work.model)
    heads = work.model.linear_num_value_heads
    keys = width.gdn_keys
    values = width.gdn_values
    chunk_states = values * work.model.linear_key_head_dim / _CHUNK
    chunk_matrices = heads * _CHUNK

    # The projection's output, the delta rule's output, and the gated norm of that.
    kept: float = work.itemsize * (2 * keys + 4 * values + 2 * heads)
    uses_fla = on_gpu and work.itemsize == 2  # flash-linear-attention's kernels
    if uses_fla:
        kept += work.itemsize * (2 * keys + values + chunk_matrices)
        workspace = work.itemsize * (2 * chunk_states + 8 * values)
    else:
        convolved = 2 * keys + (values if work.itemsize == _FP32 else 0)
        kept += _FP32 * (convolved + 2 * keys + 2 * values + chunk_matrices + chunk_states)
        workspace = _FP32 * (chunk_states + 5 * chunk_matrices + 5 * values)
    return Bytes(kept * work.tokens / work.tp, workspace * work.tokens / work.tp)


def _attention(work: Workload, on_gpu: bool) -> Bytes:
    # All of these are for one token, on one TP rank.
    width = Widths.of(work.model)
    queries = width.queries / work.tp
    keys = max(width.keys / work.tp, work.model.head_dim)

    projected = 2 * (queries + keys)  # queries, gate, keys and values
    core_inputs = queries + 2 * keys
    outputs = 2 * queries  # before and after the gate
    kept = work.itemsize * (projected + core_inputs + outputs)
    if work.cp > 1:
        # Each CP rank attends with at least one KV head, and the all-to-all returns the output in a new tensor.
        repeated_keys = max(0, work.cp * work.model.head_dim - keys)
        kept += work.itemsize * (queries + 2 * repeated_keys)
    if not on_gpu:  # The queries' norm and the gate are then not fused.
        kept += (2 * work.itemsize + _FP32) * queries
    return Bytes(kept * work.tokens, _FP32 * 3 * queries * work.tokens)


def _mlp(work: Workload, on_gpu: bool) -> Bytes:
    # The dense MLP or the shared expert keeps gate, up and SwiGLU's output. Unfused, SwiGLU also keeps its two factors.
    intermediate = Widths.of(work.model).mlp / work.tp * work.tokens * work.itemsize
    dense = (3 if on_gpu else 5) * intermediate
    experts = work.model.experts
    if not experts:
        return Bytes(dense, 2 * intermediate)

    expert_inputs, expert_intermediate = routed_bytes(work)
    router = work.own_tokens * experts.num_experts * 8
    kept = dense + work.state_bytes + router + expert_inputs + 3 * expert_intermediate
    # A GPU's dispatcher permutes the tokens, runs the all-to-all and sorts them again, each time into a new tensor.
    input_copies = 4 if on_gpu else 2.5
    sent = expert_inputs / work.imbalance  # One of the copies is of what the rank sends, which its load doesn't change.
    return Bytes(kept, sent + (input_copies - 1) * expert_inputs)


def routed_bytes(work: Workload) -> tuple[float, float]:
    """Returns the bytes of the routed experts' inputs, and of their activation's outputs."""
    experts = work.model.experts
    if not experts:
        return 0, 0
    # With a capacity, the buffers have that size whatever the load. A step that overflows them has the load's own.
    capacity = float(work.settings.get("megatron.moe_expert_rank_capacity_factor") or 0)
    rows = work.routed_tokens * max(1, capacity / work.imbalance)
    inputs = rows * work.model.hidden_size * work.etp * work.itemsize
    intermediate = rows * experts.moe_intermediate_size * work.itemsize
    return inputs, intermediate


def _logits_in_a_block(work: Workload, rows: float, on_gpu: bool) -> float:
    columns = work.model.vocab_size // work.tp
    most_logits = _LOGIT_BLOCK_ON_GPU if on_gpu else _LOGIT_BLOCK_ON_CPU
    most_rows = max(1, most_logits // columns // 128) * 128
    return min(rows, most_rows) * columns


def logit_block_bytes(work: Workload, rows: float) -> float:
    """Returns the bytes of the logits that a GPU's fused loss holds at a time, for so many rows in all."""
    return _logits_in_a_block(work, rows, on_gpu=True) * work.itemsize


def loss_bytes(work: Workload, terms: int, uses_teacher_logits: bool, table_gradients: int, on_gpu: bool) -> Bytes:
    """Returns the memory of the fused loss, which keeps its gradients in place of the logits.

    Args:
        terms: The losses that are taken together: the LM loss and each MTP step count as one each.
        uses_teacher_logits: Whether the MTP steps are distilled from the language model's logits.
        table_gradients: The whole fp32 gradients of the output projection that are held outside its `main_grad`.
    """
    is_16_bit = work.itemsize < _FP32
    rows = terms * work.tokens * work.rows.supervised
    supervised_states = rows * work.model.hidden_size * work.itemsize

    bytes_per_logit = work.itemsize
    if on_gpu:  # The kernel works in place.
        if uses_teacher_logits:
            bytes_per_logit += work.itemsize
    else:  # The CPU's works on copies in fp32.
        if is_16_bit:
            bytes_per_logit += _FP32
        if uses_teacher_logits:
            bytes_per_logit += 2 * _FP32
    logits = _logits_in_a_block(work, rows, on_gpu) * bytes_per_logit

    downcast_gradient = work.table_size * work.itemsize if table_gradients and is_16_bit else 0
    kept = terms * work.state_bytes + supervised_states + _FP32 * work.table_size * table_gradients
    return Bytes(kept, 2 * supervised_states + logits + downcast_gradient)


def module_bytes(work: Workload, block: Block) -> dict[str, float]:
    """Returns the bytes that a block saves on a GPU by each name in `recompute_modules` or `offload_modules`."""
    width = Widths.of(work.model)
    column = work.itemsize * work.tokens / work.tp  # the bytes for each unit of a width
    if block == "gdn":
        delta_rule = 2 * width.gdn_keys + width.gdn_values + work.model.linear_num_value_heads * _CHUNK
        return {
            "qkv_linear": 2 * work.state_bytes,
            "core_attn": delta_rule * column,
            "attn_proj": width.gdn_values * column,
        }
    if block == "attention":
        return {
            "qkv_linear": 2 * work.state_bytes,
            "core_attn": (width.queries + 2 * width.keys) * column,
            "attn_proj": width.queries * column,
        }
    if block != "mlp" or not work.model.experts:
        return {}
    expert_inputs, expert_intermediate = routed_bytes(work)
    return {
        "mlp_norm": work.state_bytes,
        "layernorm": work.state_bytes,
        "shared_experts": 3 * width.mlp * column,
        "expert_fc1": expert_inputs,
        "moe_act": expert_intermediate,
    }
