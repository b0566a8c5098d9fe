"""The GEMMs of each part of a model, and the FLOPs that follow from them."""

from typing import Literal, NamedTuple

from mcore_qwen35.model.architecture.language_model import Architecture, LayerType

# `mlp` is the dense MLP, or the router with the shared and routed experts. `join` is the MTP head's input projection.
Block = Literal["gdn", "attention", "mlp", "join"]

MIXERS: dict[LayerType, Literal["gdn", "attention"]] = {"linear_attention": "gdn", "full_attention": "attention"}
MTP_BLOCKS: tuple[Block, ...] = ("join", "attention", "mlp")


class Linear(NamedTuple):
    inputs: int
    outputs: int
    target: str  # its name in `lora.targets`
    projections: int = 1  # how many of Hugging Face's it holds
    splits_outputs: bool = True  # over TP; else its inputs


class Widths(NamedTuple):
    """Each over all heads."""

    gdn_keys: int
    gdn_values: int
    queries: int
    keys: int
    mlp: int  # of the dense MLP or the shared expert

    @classmethod
    def of(cls, model: Architecture) -> "Widths":
        return cls(
            model.linear_num_key_heads * model.linear_key_head_dim,
            model.linear_num_value_heads * model.linear_value_head_dim,
            model.num_attention_heads * model.head_dim,
            model.num_key_value_heads * model.head_dim,
            model.experts.shared_expert_intermediate_size if model.experts else model.intermediate_size or 0,
        )


def linears(model: Architecture, block: Block) -> list[Linear]:
    """Returns the block's linear layers, with one pair for all routed experts."""
    hidden = model.hidden_size
    width = Widths.of(model)

    def up_and_down(target: str, up: int, projections: int, down: int) -> list[Linear]:
        """Returns a column-parallel layer with `up` outputs, and a row-parallel one with `down` inputs."""
        return [Linear(hidden, up, target, projections), Linear(down, hidden, target, splits_outputs=False)]

    if block == "gdn":
        # Queries and keys, values and their gates, beta and alpha.
        up = 2 * (width.gdn_keys + width.gdn_values + model.linear_num_value_heads)
        return up_and_down("gdn", up, projections=4, down=width.gdn_values)
    if block == "attention":
        gates = width.queries if model.has_attention_gate else 0
        up = width.queries + gates + 2 * width.keys
        return up_and_down("attention", up, projections=3, down=width.queries)
    if block == "join":
        return [Linear(2 * hidden, hidden, "mlp")]
    layers = up_and_down("mlp", 2 * width.mlp, projections=2, down=width.mlp)
    if model.experts:
        routed = model.experts.moe_intermediate_size
        layers += up_and_down("experts", 2 * routed, projections=1, down=routed)
    return layers


def weight_flops(model: Architecture, block: Block) -> int:
    """Returns the FLOPs of a token's forward pass through the block's weights."""
    active_weights = 0
    for linear in linears(model, block):
        copies = model.experts.num_experts_per_tok if model.experts and linear.target == "experts" else 1
        active_weights += copies * linear.inputs * linear.outputs
    if model.experts and block == "mlp":
        active_weights += model.hidden_size * model.experts.num_experts  # the router
    return 2 * active_weights


def mixing_flops(model: Architecture, block: Block, context: int) -> int:
    """Returns the FLOPs of a token's forward pass through the delta rule, or attention's causal half."""
    width = Widths.of(model)
    if block == "gdn":
        return 2 * 3 * width.gdn_values * model.linear_key_head_dim
    if block == "attention":
        return 2 * context * width.queries
    return 0


def projection_flops(model: Architecture) -> int:
    """Returns the FLOPs of a token's forward pass through the output projection."""
    return 2 * model.hidden_size * model.vocab_size


def flops_per_token(model: Architecture, context: int) -> float:
    """Counts the GEMMs, forward and backward, with one step of the MTP head."""
    blocks: list[Block] = [*(MIXERS[kind] for kind in model.layer_types), *MTP_BLOCKS]
    blocks += ["mlp"] * model.num_layers
    in_blocks = sum(weight_flops(model, block) + mixing_flops(model, block, context) for block in blocks)
    forward = in_blocks + 2 * projection_flops(model)  # The LM loss projects, and so does the MTP loss.
    return 3.0 * forward  # The backward pass has a dgrad and a wgrad GEMM for each.
