"""Guest kernels and disks, built from Debian packages."""
