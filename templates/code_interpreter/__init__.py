"""The service on port 49999 of the code-interpreter template. It runs only in a guest."""
