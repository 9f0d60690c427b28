"""Fetches what the Kubernetes lab needs, then runs the cluster's tests on it, with no way out."""

import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import engine
from e2b_compat.services.recipes import load_recipe
from engine.vm.images.parts import build_parts
from tests.support import assets
from tests.support.kubernetes import image, programs
from tests.support.sealed import seal

logging.basicConfig(level=logging.INFO, format="%(message)s")
programs.search_path()
with ThreadPoolExecutor() as pool:
    disk = pool.submit(engine.build_disk, assets.CACHE, load_recipe("base"))
    image.build()
    build_parts(assets.CACHE)
    assets.postgresql()
disk.result()
seal()
os.environ["TEST_CLUSTER"] = "kubernetes"
os.environ.setdefault("TEST_PATIENCE", "2")
os.environ["no_proxy"] = os.environ["NO_PROXY"] = "*"  # No proxy can be reached from here.
pytest = [sys.executable, "-B", "-m", "pytest", "-p", "no:cacheprovider", "--timeout", "1200"]
choice = ["-o", "testpaths=tests/cluster", "-m", "not soak and not host"]
os.execv(sys.executable, [*pytest, *choice, *sys.argv[1:]])
