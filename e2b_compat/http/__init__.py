"""HTTP plumbing that the three APIs share."""
