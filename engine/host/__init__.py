"""Every privileged call on the host: namespaces, cgroups, mounts and confined processes."""
