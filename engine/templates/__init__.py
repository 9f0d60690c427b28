"""Templates and snapshots, which sandboxes start from, and the builds that make them."""
