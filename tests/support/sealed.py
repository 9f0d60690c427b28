"""Fetches what the tests need, then runs a command in a network namespace with no way out."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from engine.host.syscalls import unshare_network
from tests.support import host_assets, releases, soak_assets
from tests.support.assets import fetch_all


def seal():
    unshare_network()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        old_release = pool.submit(releases.release, releases.FORMAT_1)
        fetch_all()
    old_release.result()
    host_assets.fetch()
    command = sys.argv[1:]
    if command[0] == "--soak":
        del command[0]
        soak_assets.fetch()
        for commit in (releases.FORMAT_2, releases.FIRST_CLUSTER):
            releases.release(commit)
    seal()
    os.execvp(command[0], command)
