"""What runs in a client's process. None of it changes what the SDK sends."""
