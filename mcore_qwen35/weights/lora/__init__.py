"""LoRA's tensors: which layers get adapters, and merging. `model.lora` has the modules."""
