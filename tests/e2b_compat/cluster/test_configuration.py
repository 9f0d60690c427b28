import pytest

from e2b_compat.cluster.configuration import node_config
from e2b_compat.settings import Settings, UsageError
from engine.cluster import ClusterConfig

CLUSTER = ClusterConfig("postgresql://127.0.0.1/name", "/objects", b"key")
EVERYWHERE = ("0.0.0.0", 7443)


@pytest.mark.parametrize(
    ("given", "address"),
    [(None, "127.0.0.1"), ("localhost", "127.0.0.1"), ("10.1.2.3", "10.1.2.3"), ("::1", "::1")],
)
def test_a_node_registers_an_ip_address_since_packet_filters_take_no_name(given, address):
    assert node_config(Settings(node_address=given), CLUSTER, EVERYWHERE).address == address


def test_a_name_that_can_have_no_address_is_refused():
    with pytest.raises(UsageError, match=r"node_address.*an IP address, or a name that has one"):
        node_config(Settings(node_address="a..b"), CLUSTER, EVERYWHERE)


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"])
def test_the_object_store_is_closed_to_guests_whichever_variable_names_it(variable, monkeypatch):
    monkeypatch.setenv(variable, "http://10.1.2.3:8333")
    assert ("10.1.2.3", 8333) in node_config(Settings(), CLUSTER, EVERYWHERE).services
