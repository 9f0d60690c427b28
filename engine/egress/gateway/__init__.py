"""Code that runs in the gateway: unprivileged, and parsing what guests send."""
