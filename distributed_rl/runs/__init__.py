"""What a run stores: its folder, checkpoints and W&B run."""
