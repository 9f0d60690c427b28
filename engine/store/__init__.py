"""What is kept on disk: checkpoints and records."""
