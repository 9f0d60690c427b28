"""`e2b-compat redteam`: root in a guest tries to get past the network policy."""
