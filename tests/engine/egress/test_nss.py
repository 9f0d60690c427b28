"""The database that is written without NSS, as NSS's own certutil sees it."""

import ssl
import subprocess

from engine.egress import nss
from engine.util import certificates


def test_nss_trusts_the_ca_for_websites_and_can_add_to_the_database(tmp_path):
    def certutil(*arguments):
        command = ["certutil", "-d", f"sql:{tmp_path}", *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout

    ca, stranger = certificates.make_ca("Egress"), certificates.make_ca("Stranger")
    der = ssl.PEM_cert_to_DER_cert(certificates.public_part(ca))
    (tmp_path / "cert9.db").write_bytes(nss.database_trusting(der))
    for name, issuer, verdict in (("a.test", ca, "is valid"), ("b.test", stranger, "is invalid")):
        leaf = certificates.issue_certificate(issuer, name, 9)
        (tmp_path / name).write_text(certificates.public_part(leaf))
        certutil("-A", "-n", name, "-t", ",,", "-i", tmp_path / name)
        assert verdict in certutil("-V", "-n", name, "-u", "V")
        certutil("-D", "-n", name)  # Both have the same subject.
    assert certutil("-L").split()[-2:] == ["sandbox-egress", "C,,"]
