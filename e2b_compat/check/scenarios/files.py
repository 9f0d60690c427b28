"""A sandbox's files."""

import os
import urllib.request

import e2b

from e2b_compat.check.trial import PATIENCE_S, Trial, expect, raising, sdk, until


def read_and_write(trial: Trial) -> None:
    files, data = trial.sandbox().files, os.urandom(300_000)
    expect("the path", files.write("new/text", "héllo").path, "/home/user/new/text")
    files.write("/root/data", data, user="root")
    expect("the text", files.read("new/text"), "héllo")
    expect("the bytes", files.read("/root/data", "bytes", user="root") == data)
    expect("the stream", b"".join(files.read("/root/data", "stream", user="root")) == data)
    with raising(e2b.NotFoundException, "reading a missing file"):
        files.read("missing")


def directories(trial: Trial) -> None:
    files = trial.sandbox().files
    expect("make_dir, twice", (files.make_dir("a/b"), files.make_dir("a/b")), (True, False))
    files.write("a/b/old", "text")
    files.rename("a/b/old", "a/b/new")
    expect("the list", sorted(each.name for each in files.list("a", depth=2)), ["b", "new"])
    expect("the size", sdk("get_info", root=files)("a/b/new").size, 4)
    files.remove("a")
    expect("exists after remove", files.exists("a"), False)


def upload_options(trial: Trial) -> None:
    files = trial.sandbox().files
    write = sdk("write_files", "gzip", "use_octet_stream", "metadata", root=files)
    for octets in (False, True):
        entries = [{"path": f"{name}-{octets}", "data": name} for name in "ab"]
        write(entries, gzip=octets, use_octet_stream=octets, metadata={"key": "value"})
        expect("the content", files.read(f"b-{octets}", gzip=True), "b")
        expect("the metadata", files.get_info(f"a-{octets}").metadata, {"key": "value"})


def watch(trial: Trial) -> None:
    files = trial.sandbox().files
    files.make_dir("watched/deep")
    handle = files.watch_dir("watched", recursive=True)
    files.write("watched/deep/file", "text")
    expect("the event's name", until("an event", handle.get_new_events)[0].name, "deep/file")
    handle.stop()


def signed_urls(trial: Trial) -> None:
    sandbox, headers = trial.sandbox(secure=True), {"Content-Type": "application/octet-stream"}
    upload = sdk("upload_url", "use_signature_expiration", root=sandbox)
    request = urllib.request.Request(upload("file", use_signature_expiration=600), b"text", headers)
    urllib.request.urlopen(request, timeout=PATIENCE_S).close()
    with urllib.request.urlopen(sandbox.download_url("file"), timeout=PATIENCE_S) as reply:
        expect("the download", reply.read(), b"text")
