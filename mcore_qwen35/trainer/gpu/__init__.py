"""What only a GPU run needs: its start-up checks, warm-up, CUDA graphs and communication buffers."""
