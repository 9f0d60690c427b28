"""Users' templates. All that a build runs or unpacks stays inside a VM."""
