#!/bin/sh
# Templates written for E2B's image name this as their start command. Here it has nothing to start.
exec curl -fsS localhost:49999/health
