"""The models that are measured."""

from mcore_qwen35.model.architecture.presets import RELEASES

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
# The 0.8B at a quarter of its width, with four layers.
DENSE_TIED = RELEASES["Qwen3.5-0.8B"] | {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 896,
    "head_dim": 64,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "vocab_size": 8000,
    "eos_token_id": 0,
}
# Narrow enough for long sequences, with few and wide experts.
LONG_CHAT = BENCHMARK | {
    "num_hidden_layers": 4,
    "hidden_size": 192,
    "num_attention_heads": 4,
    "head_dim": 48,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 48,
    "linear_value_head_dim": 48,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 96,
}
