"""The only way out of a sandbox: its policy, and the gateway process that applies it."""
