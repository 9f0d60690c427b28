"""A node: the engine of one machine, with its records and checkpoints shared."""
