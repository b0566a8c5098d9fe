"""What each part of the model costs on one rank, by estimate or by measurement."""
