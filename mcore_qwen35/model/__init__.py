"""The model: described whole, built a stage at a time. Importing its modules imports Megatron."""
