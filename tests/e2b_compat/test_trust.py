import contextlib
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store

from e2b_compat.client_file import ClientFile
from e2b_compat.server import tls


def test_the_ca_vouches_for_its_domain_only_and_is_kept(tmp_path):
    _, pem = tls.issue_private(tmp_path, "a.test")
    ca = x509.load_pem_x509_certificate(pem.encode())
    constraints = ca.extensions.get_extension_for_class(x509.NameConstraints)
    assert constraints.critical and constraints.value.permitted_subtrees == [x509.DNSName("a.test")]
    assert len(constraints.value.excluded_subtrees) == 2
    assert tls.issue_private(tmp_path, "a.test")[1] == pem
    leaf = x509.load_pem_x509_certificate((tmp_path / "server.pem").read_bytes())
    policy = PolicyBuilder().store(Store([ca]))
    assert policy.build_server_verifier(x509.DNSName("api.a.test")).verify(leaf, []) == [leaf, ca]
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.iterdir())


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"])
def test_clients_keep_what_they_trusted(tmp_path, variable):
    ours, theirs = (tls.issue_private(tmp_path, name)[1] for name in ("a.test", "b.test"))
    client = ClientFile("a.test", "key", "127.0.0.1", 443, ours)
    variables = client.variables(tmp_path, {variable: str(tmp_path / "ca-b.test.pem")})
    assert Path(variables[variable]).read_text() == theirs + ours  # And not the key beside it.
    assert client.variables(tmp_path, variables) == variables


def test_the_shim_loads_no_server_code():
    program = "import sys, e2b_compat; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    ).stdout.split()
    assert "e2b_compat" in loaded and not {"engine", "envd", "uvicorn", "starlette"} & set(loaded)


def test_no_session_tickets_are_sent_since_they_can_hang_threaded_clients(tmp_path):
    context, ca = tls.issue_private(tmp_path, "a.test")
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = ssl.create_default_context(cadata=ca).wrap_bio(down, up, server_hostname="x.a.test")
    server = context.wrap_bio(up, down, server_side=True)
    for side in (client, server, client, server):
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()
    assert server.version() == "TLSv1.3" and down.pending == 0
