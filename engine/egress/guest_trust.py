"""Makes a guest's programs trust the egress CA."""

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
        ),
        _BUNDLE,
    ),
    **dict.fromkeys(("NODE_EXTRA_CA_CERTS", "DENO_CERT"), _CERTIFICATE),
}
# Run as root, with the certificate in $CA. It does what update-ca-certificates would, in a
# fraction of the time. Java's store is made from /etc/ssl/certs when Java is installed.
INSTALL = f"""
set -e
printf %s "$CA" > {_CERTIFICATE}
cat {_CERTIFICATE} >> {_BUNDLE}
ln -sf {_CERTIFICATE} /etc/ssl/certs/sandbox-egress.pem
ln -sf sandbox-egress.pem "/etc/ssl/certs/$(openssl x509 -noout -hash -in {_CERTIFICATE}).0"
if [ -d /etc/ssl/certs/java ]; then update-ca-certificates --fresh; fi
echo 'Defaults env_keep += "{" ".join(VARIABLES)}"' > /etc/sudoers.d/sandbox-egress
chmod 440 /etc/sudoers.d/sandbox-egress
"""
