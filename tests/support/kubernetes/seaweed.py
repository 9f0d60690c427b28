"""SeaweedFS, as the lab's S3 store."""

import json
import secrets

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.kubernetes.machines import kill_started
from tests.support.waiting import eventually

PORT, BUCKET, PREFIX, REGION = 8333, "store", "cluster", "us-east-1"


class Seaweed:
    """It ends with its machine."""

    def __init__(self, machine):
        self.machine, self.process = machine, None
        self.endpoint = f"http://{machine.address}:{PORT}"
        key, secret = "test", secrets.token_hex()
        self.keys = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
        identity = {"name": "test", "actions": ["Admin", "Read", "Write", "List"]}
        identity["credentials"] = [{"accessKey": key, "secretKey": secret}]
        (machine.home / "s3.json").write_text(json.dumps({"identities": [identity]}))
        (machine.home / "s3").mkdir()
        self.client = S3Store(
            BUCKET,
            endpoint=self.endpoint,
            region=REGION,
            access_key_id=key,
            secret_access_key=secret,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def launch(self):
        flags = ["-dir=s3", f"-ip={self.machine.address}", "-master.telemetry=false"]
        flags += ["-master.volumeSizeLimitMB=1024", "-volume.max=50", "-volume.minFreeSpace=0"]
        self.process = self.machine.start("weed", "server", *flags, "-s3", "-s3.config=s3.json")

    def wait(self):
        def works():
            assert self.process.poll() is None, (self.machine.home / "weed.log").read_text()[-3000:]
            try:  # An administrator's first write makes the bucket.
                self.client.put("probe", secrets.token_bytes(2**16))
                return self.client.get("probe").bytes()
            except (BaseError, OSError):
                return False

        eventually(works, 180, interval=0.5)

    def kill(self):
        kill_started(self.process)

    def objects(self):
        listed = obstore.list(self.client, PREFIX).collect()
        return {each["path"].removeprefix(f"{PREFIX}/"): each["size"] for each in listed}

    def damage(self, key):
        content = bytearray(self.client.get(f"{PREFIX}/{key}").bytes())
        content[len(content) // 2] ^= 0xFF
        self.client.put(f"{PREFIX}/{key}", bytes(content))
