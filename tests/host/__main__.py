"""Fetches what the Debian host needs, then runs pytest in a network namespace with no way out."""

import logging
import os
import sys

from tests.support import assets, debian_disk
from tests.support.sealed import seal

if os.uname().machine != "x86_64":
    sys.exit("The Debian host needs an x86-64 machine")
logging.basicConfig(level=logging.INFO, format="%(message)s")
assets.firecracker_dir()
debian_disk.guest_images()
debian_disk.fresh_system()
seal()
os.environ.setdefault("TEST_PATIENCE", "5")
os.environ["no_proxy"] = os.environ["NO_PROXY"] = "*"  # No proxy can be reached from here.
pytest = [sys.executable, "-B", "-m", "pytest", "-p", "no:cacheprovider"]
os.execv(sys.executable, [*pytest, "-m", "host", "--timeout", "1200", *sys.argv[1:]])
