"""The models that are measured, and the work in a token of each."""

from typing import Any

from mcore_qwen35.config.architecture import read_architecture
from mcore_qwen35.config.presets import RELEASES

# The 397B at a sixteenth of its width.
BENCHMARK = RELEASES["Qwen3.5-397B-A17B"] | {
    "num_hidden_layers": 8,
    "hidden_size": 256,
    "num_attention_heads": 8,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "num_experts": 32,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "vocab_size": 15520,
    "eos_token_id": 0,
}
# Four layers of the 35B with a quarter of its experts: transformers' full logits and Adam fit one 80 GB GPU.
ONE_GPU = RELEASES["Qwen3.5-35B-A3B"] | {"num_hidden_layers": 4, "num_experts": 64}


def flops_per_token(config: dict[str, Any], seq: int) -> float:
    """Matrix products, forward and backward, with the MTP head. Attention counts its causal half."""
    model = read_architecture(config, "the benchmark")
    hidden, heads = model.hidden_size, model.num_attention_heads * model.head_dim
    keys = model.linear_num_key_heads * model.linear_key_head_dim
    values = model.linear_num_value_heads * model.linear_value_head_dim
    mixers = {
        "full_attention": hidden * (3 * heads + 2 * model.num_key_value_heads * model.head_dim) + seq * heads,
        "linear_attention": hidden * (2 * keys + 3 * values + 2 * model.linear_num_value_heads)
        + 3 * values * model.linear_key_head_dim,
    }
    mlp = 3 * hidden * (model.intermediate_size or 0)
    if experts := model.experts:
        width = experts.num_experts_per_tok * experts.moe_intermediate_size + experts.shared_expert_intermediate_size
        mlp = hidden * (3 * width + experts.num_experts)
    layers = sum(mixers[kind] + mlp for kind in (*model.layer_types, "full_attention"))
    return 6.0 * (layers + 2 * hidden * hidden + 2 * hidden * model.vocab_size)
