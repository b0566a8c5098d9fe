"""Megatron-LM's own trainer around our model: `torchrun -m mcore_qwen35.integrations.megatron_lm`."""
