"""The code of the gateway process, which is unprivileged because it parses what guests send."""
