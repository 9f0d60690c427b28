import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from e2b_compat.settings import Settings, UsageError, load_settings


def from_file(tmp_path, content, flags=None, environment=None):
    (tmp_path / "config.toml").write_bytes(content)
    return load_settings(
        {"config": str(tmp_path / "config.toml"), **(flags or {})}, environment or {}
    )


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path):
    content = b'\xef\xbb\xbfmax_sandboxes = 1\r\nvmm = "qemu"\r\nmemory-overcommit = 2\r\n'
    environment = {"E2B_COMPAT_MAX_SANDBOXES": "2", "E2B_COMPAT_VMM": "firecracker"}
    settings = from_file(tmp_path, content, {"max_sandboxes": "3"}, environment)
    assert (settings.max_sandboxes, settings.vmm, settings.memory_overcommit) == (
        3,
        "firecracker",
        2,
    )


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b'\nlisen = "x"', "line 2: 'lisen' is not a setting; try listen"),
        (b'# note\n\nmax_sandboxes = "many"', "line 3: 'max_sandboxes': Expected `int`"),
        (b'vmm = "xen"', "'vmm': Invalid enum value"),
        (b"vmm = qemu", "line 1"),
        (b'listen = "8443"', "HOST:PORT"),
        (b'domain = "https://example.com"', "domain must be a name"),
        (b'tls_key = "key.pem"', "go together"),
        (b'data_dir = "a"\ndata-dir = "b"', "set twice"),
        ('vmm = "qemu"'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, complaint):
    with pytest.raises(UsageError, match=complaint):
        from_file(tmp_path, content)


@pytest.mark.parametrize(
    ("domain", "port", "public"),
    [("a.test", 8443, "a.test:8443"), ("A.test", 443, "a.test"), ("a.test:443", 8443, "a.test")],
)
def test_the_domain_carries_the_port_that_clients_use(domain, port, public):
    assert Settings(domain=domain).public_domain(port) == public


@given(st.sampled_from(Settings.__struct_fields__), st.text())
def test_any_flag_value_is_taken_or_refused(name, value):
    with contextlib.suppress(UsageError):
        assert isinstance(load_settings({"config": "/dev/null", name: value}, {}), Settings)
