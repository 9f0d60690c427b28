"""Prepares a cluster at full speed, for the emulated host to go on with."""

import shutil
import signal
import subprocess

from tests.support.cluster import Cluster


def seed_cluster(home, ca_directory):
    """Leave a stopped cluster in `home`, and return its nodes' store images by mount point.

    The database, the object store and both nodes then have the template's disk.
    """
    stores = {}
    with Cluster(home.with_name("seeding"), ca_directory, "--store-size-mib", "16384") as cluster:
        for name, server in cluster.servers.items():
            server.stop()
            data = home / name / "data"
            (data / "store").mkdir(parents=True)
            for each in ("format", "node-id"):
                shutil.copy(server.data / each, data)
            # Outside `home`, or the node would measure its room on the disk that holds the image.
            stores[data / "store"] = (server.data / "store.img").rename(home.parent / f"{name}.img")
        for index in (0, 1):
            cluster.stop_front(index, signal.SIGTERM)
        cluster.postgres.process.send_signal(signal.SIGINT)
        cluster.postgres.process.wait()
        kept = [cluster.home / each for each in ("postgres", "objects", "key", "front0", "front1")]
        subprocess.run(["cp", "--archive", "--link", *kept, home], check=True)
    return stores
