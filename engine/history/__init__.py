"""What happened to each sandbox, kept after it has ended."""
