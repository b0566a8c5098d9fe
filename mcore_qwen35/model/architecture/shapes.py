"""The matrix products of each part of a model, and the FLOPs that follow from them."""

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
    hidden, width = model.hidden_size, Widths.of(model)

    def pair(target: str, outputs: int, projections: int, inputs: int) -> list[Linear]:
        return [Linear(hidden, outputs, target, projections), Linear(inputs, hidden, target, splits_outputs=False)]

    if block == "gdn":
        return pair("gdn", 2 * (width.gdn_keys + width.gdn_values + model.linear_num_value_heads), 4, width.gdn_values)
    if block == "attention":
        return pair("attention", 2 * (width.queries + width.keys), 3, width.queries)
    if block == "join":
        return [Linear(2 * hidden, hidden, "mlp")]
    routed = model.experts.moe_intermediate_size if model.experts else 0
    return pair("mlp", 2 * width.mlp, 2, width.mlp) + (pair("experts", 2 * routed, 1, routed) if routed else [])


def weight_flops(model: Architecture, block: Block) -> int:
    """Returns the FLOPs of a token's forward pass through the block's weights."""
    active = model.experts.num_experts_per_tok if model.experts else 0
    router = model.hidden_size * model.experts.num_experts if model.experts and block == "mlp" else 0
    products = (
        each.inputs * each.outputs * (active if each.target == "experts" else 1) for each in linears(model, block)
    )
    return 2 * (sum(products) + router)


def mixing_flops(model: Architecture, block: Block, context: int) -> int:
    """Returns the FLOPs of a token's forward pass through the delta rule, or attention's causal half."""
    width = Widths.of(model)
    return 2 * {"gdn": 3 * width.gdn_values * model.linear_key_head_dim, "attention": context * width.queries}.get(
        block, 0
    )


def projection_flops(model: Architecture) -> int:
    return 2 * model.hidden_size * model.vocab_size


def flops_per_token(model: Architecture, context: int) -> float:
    """Counts the matrix products, forward and backward, with one step of the MTP head."""
    blocks: list[Block] = [*(MIXERS[kind] for kind in model.layer_types), *MTP_BLOCKS]
    blocks += ["mlp"] * model.num_layers
    inside = sum(weight_flops(model, block) + mixing_flops(model, block, context) for block in blocks)
    return 3.0 * (inside + 2 * projection_flops(model))
