"""Makes a guest's programs trust the egress CA."""

from engine.util import certificates

_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
_CERTIFICATE = "/usr/local/share/ca-certificates/sandbox-egress.crt"
VARIABLES = {
    **dict.fromkeys(
        (
            "SSL_CERT_FILE",
            "REQUESTS_CA_BUNDLE",
            "CURL_CA_BUNDLE",
            "GIT_SSL_CAINFO",
            "CARGO_HTTP_CAINFO",
            "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
        ),
        _BUNDLE,
    ),
    **dict.fromkeys(("NODE_EXTRA_CA_CERTS", "DENO_CERT"), _CERTIFICATE),
}
# This script runs as root, once `files` are in place. It does what update-ca-certificates would, in
# a fraction of the time. Java's store is made from /etc/ssl/certs when Java is installed.
INSTALL = f"""
set -e
PATH=$PATH:/.runtime/bin
mkdir -p /etc/ssl/certs /etc/sudoers.d
[ -s {_BUNDLE} ] || cp /.runtime/ca-certificates.crt {_BUNDLE}
cat {_CERTIFICATE} >> {_BUNDLE}
ln -sf {_CERTIFICATE} /etc/ssl/certs/sandbox-egress.pem
if hash=$(openssl x509 -noout -hash -in {_CERTIFICATE} 2> /dev/null); then
    ln -sf sandbox-egress.pem "/etc/ssl/certs/$hash.0"
fi
for anchors in /etc/pki/ca-trust/source/anchors /etc/ca-certificates/trust-source/anchors; do
    if [ -d $anchors ]; then cp {_CERTIFICATE} $anchors; update-ca-trust || true; fi
done
if [ -f /etc/ssl/certs/java/cacerts ]; then
    keytool -J-XX:TieredStopAtLevel=1 -importcert -noprompt -alias "sandbox-egress-$hash" \\
        -file {_CERTIFICATE} -keystore /etc/ssl/certs/java/cacerts -storepass changeit || true
fi
echo 'Defaults env_keep += "{" ".join(VARIABLES)}"' > /etc/sudoers.d/sandbox-egress
chmod 440 /etc/sudoers.d/sandbox-egress
"""


def files(authority: bytes) -> dict[str, str]:
    return {_CERTIFICATE: certificates.public_part(authority)}
