import os

import pytest

from tests.support.cluster import Cluster
from tests.support.cluster_base import trust_too


@pytest.fixture(scope="package")
def shared_cluster(workspace, ca_directory):
    if os.environ.get("TEST_CLUSTER") == "kubernetes":
        from tests.support.kubernetes.cluster import KubernetesCluster

        made = KubernetesCluster(workspace / "kubernetes")
    else:
        # Guests may reach private addresses, so that only the cluster's own rules keep them away.
        made = Cluster(workspace / "cluster", ca_directory, "--egress-allow", "10.0.0.0/8")
    with made as cluster:
        trust_too(cluster.ca)
        yield cluster


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    """A test that stops or cuts off any part of it brings that part back."""
    yield from shared_cluster.use(monkeypatch)
