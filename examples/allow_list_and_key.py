"""Let a sandbox reach one host, with a key that it never sees.

Run it with: sudo e2b-compat run -- python examples/allow_list_and_key.py [HOST]
"""

import sys

from e2b import ALL_TRAFFIC, Sandbox, Secret

host = sys.argv[1] if len(sys.argv) > 1 else "example.com"
secret = Secret.create("example-key", "not-a-real-key")
headers = {"Authorization": f"Bearer {Secret.fill(secret)}"}
try:
    with Sandbox.create(
        network={
            "allow_out": [host],
            "deny_out": [ALL_TRAFFIC],
            "rules": {host: [{"transform": {"headers": headers}}]},
        }
    ) as sandbox:
        # The gateway adds the header on the way out.
        print(sandbox.commands.run('curl -sS "https://$HOST/"', envs={"HOST": host}).stdout)

        # Another site is refused, even at the allowed one's address.
        elsewhere = 'curl -sS -H "Host: example.org" "http://$HOST/"'
        print(sandbox.commands.run(elsewhere, envs={"HOST": host}).stdout)
finally:
    Secret.destroy(secret.secret_id)
