"""Reads the setting that says where the object store is."""

import re
from pathlib import Path
from urllib.parse import unquote

from obstore.exceptions import BaseError

from engine.cluster.archive.bucket import Bucket
from engine.cluster.archive.directory import Directory
from engine.cluster.archive.objects import Objects
from engine.errors import HostError

_BUCKET = re.compile(r"s3://([\w.-]+)(/[^?#]*)?", re.ASCII)
_FILE = re.compile(r"file://(?:localhost)?(/.*)")


def open_objects(url: str) -> Objects:
    """Accept `s3://bucket[/prefix]`, or a shared directory. Neither is reached until it is used."""
    if url.startswith("/"):
        return Directory(Path(url))
    if found := _FILE.fullmatch(url):
        return Directory(Path(unquote(found[1])))
    if found := _BUCKET.fullmatch(url):
        try:
            return Bucket(found[1], (found[2] or "").strip("/"))
        except (BaseError, ValueError) as error:
            why = str(error).partition("\n")[0]
            raise HostError(f"the object store's URL or AWS_* settings are wrong: {why}") from error
    raise HostError(  # The URL is not repeated, since it may hold a key.
        "the object store's URL must be s3://BUCKET, s3://BUCKET/PREFIX, or the absolute path of "
        "a shared directory"
    )
