"""LoRA's tensors: which layers get adapters, merging, and the PEFT export. `model.lora` has the modules."""
