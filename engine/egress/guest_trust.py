"""Makes a guest's programs trust the egress CA."""

import base64
import json
import ssl

from engine.egress import nss
from engine.util import certificates

_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
_CERTIFICATE = "/usr/local/share/ca-certificates/sandbox-egress.crt"
_NSS_DATABASE = "/usr/lib/sandbox/cert9.db.base64"  # Files reach a guest as text.
# Chromium, Google Chrome, and the Chrome for Testing that Playwright and Puppeteer download.
_BROWSER_POLICIES = [
    f"/etc/{browser}/policies/managed/sandbox-egress.json"
    for browser in ("chromium", "opt/chrome", "opt/chrome_for_testing")
]
VARIABLES = {
    **dict.fromkeys(
        (
            "SSL_CERT_FILE",
            "REQUESTS_CA_BUNDLE",
            "CURL_CA_BUNDLE",
            "GIT_SSL_CAINFO",
            "CARGO_HTTP_CAINFO",
            "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
            "HTTPLIB2_CA_CERTS",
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
add_to_java() {{
    "$1" -J-XX:TieredStopAtLevel=1 -importcert -noprompt -alias "sandbox-egress-$hash" \\
        -file {_CERTIFICATE} -keystore "$2" -storepass changeit || true
}}
if [ -f /etc/ssl/certs/java/cacerts ]; then add_to_java keytool /etc/ssl/certs/java/cacerts; fi
# Images of Java have a store of their own, where a distribution's Java has a link to the system's.
for java in /opt/java/openjdk /usr/local/openjdk-* /usr/lib/jvm/*; do
    for store in "$java"/{{,jre/}}lib/security/cacerts; do
        if [ -f "$store" ] && [ ! -L "$store" ]; then add_to_java "$java/bin/keytool" "$store"; fi
    done
done
# Chromium's headless shell reads no policies, only the NSS database in its user's home.
for home in /root /home/user /etc/skel; do
    nss=$home/.pki/nssdb
    if [ -d $home ] && [ ! -e $nss ] && [ ! -e $home/.local/share/pki/nssdb ]; then
        mkdir -p $nss && base64 -d {_NSS_DATABASE} > $nss/cert9.db &&
            chown -R "$(stat -Lc %u:%g $home)" $home/.pki || true
    fi
done
echo 'Defaults env_keep += "{" ".join(VARIABLES)}"' > /etc/sudoers.d/sandbox-egress
chmod 440 /etc/sudoers.d/sandbox-egress
"""


def files(authority: bytes) -> dict[str, str]:
    pem = certificates.public_part(authority)
    der = ssl.PEM_cert_to_DER_cert(pem)
    policy = json.dumps({"CACertificates": [base64.b64encode(der).decode()]})
    return {
        _CERTIFICATE: pem,
        _NSS_DATABASE: base64.encodebytes(nss.database_trusting(der)).decode(),
        **dict.fromkeys(_BROWSER_POLICIES, policy),
    }
