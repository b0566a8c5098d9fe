"""LoRA: which layers get adapters, their modules, merging, and the PEFT export."""
