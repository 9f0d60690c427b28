"""What E2B clients expect on port 49983 of a sandbox: Connect RPC and `/files`."""
