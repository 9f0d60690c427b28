"""The two roles of a cluster, and the command that moves one machine into one."""
