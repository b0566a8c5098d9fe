"""The tensor files of our checkpoints. `sources.checkpoints` reads their manifests, without torch."""
