"""Our loader and weight bridge inside mcore-bridge, which ms-swift builds its Megatron models with."""
