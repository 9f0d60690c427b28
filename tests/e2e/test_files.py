import asyncio
import hashlib
import random
import tempfile

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    FileNotFoundException,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
)

from tests.support.guest import sh
from tests.support.server import trusting
from tests.support.waiting import eventually


@pytest.mark.quick
def test_files_are_written_listed_described_renamed_and_removed(sandbox):
    files, odd = sandbox.files, 'a "b" \\ é;%41&.txt'
    written = files.write_files(
        [{"path": f"top/sub/{odd}", "data": "1"}, {"path": "~/top/z", "data": b""}]
    )
    assert [each.path for each in written] == [f"/home/user/top/sub/{odd}", "/home/user/top/z"]
    assert files.read(f"top/sub/{odd}") == "1"
    sh(sandbox, r"ln -s sub top/link; touch top/$'\xff'; mkfifo top/fifo")
    assert [each.name for each in files.list("top", depth=2)] == ["link", "sub", odd, "z", "\ufffd"]
    link, sub = files.get_info("top/link"), files.get_info("top/sub")
    assert (link.type, link.symlink_target, link.permissions) == (
        FileType.DIR,
        sub.path,
        "Lrwxrwxrwx",
    )
    assert (sub.owner, sub.group, sub.mode, sub.permissions) == (
        "user",
        "user",
        0o755,
        "drwxr-xr-x",
    )
    assert files.make_dir("new/dir") and not files.make_dir("new/dir")
    assert files.rename("top/z", "other/z").path == "/home/user/other/z"
    assert files.read("top/fifo") == "" and "MemTotal" in files.read("/proc/meminfo")
    files.remove("top/link")
    assert files.exists("top/sub") and not files.exists("other/z/below")
    files.remove("top")
    files.remove("top")
    for missing in (files.read, files.get_info, files.list, files.watch_dir):
        with pytest.raises(FileNotFoundException):
            missing("top")
    for wrong in (
        lambda: files.read("new"),
        lambda: files.write("new", "x" * 2**22),
        lambda: files.write("other/z/x", ""),
    ):
        with pytest.raises(InvalidArgumentException, match="directory"):
            wrong()


def test_a_long_listing_arrives_whole(sandbox):
    sh(sandbox, "mkdir many; cd many; seq -w 3000 | xargs touch")
    assert [each.name for each in sandbox.files.list("many")] == [
        f"{n + 1:04}" for n in range(3000)
    ]


@pytest.mark.parametrize("size", [0, 20_000, 130_000, 200_000_000])
def test_random_bytes_go_in_and_out(sandbox, size):
    data = random.Random(size).randbytes(size)
    digest = hashlib.sha256(data).hexdigest()
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        sandbox.files.write("blob", file if size > 10**6 else data, request_timeout=300)
    assert sh(sandbox, "sha256sum blob").split()[0] == digest
    assert (
        hashlib.sha256(sandbox.files.read("blob", format="bytes", request_timeout=300)).hexdigest()
        == digest
    )
    assert (
        hashlib.sha256(b"".join(sandbox.files.read("blob", format="stream"))).hexdigest() == digest
    )
    with pytest.raises(FileNotFoundException):
        sandbox.files.read("missing", format="stream")


def test_uploads_take_gzip_and_metadata_and_report_a_full_disk(sandbox):
    sandbox.files.write("f", "x" * 10**6, gzip=True, metadata={"Author": "a b"})
    assert sandbox.files.read("f", gzip=True) == "x" * 10**6
    assert sandbox.files.rename("f", "g").metadata == {"author": "a b"}
    sandbox.files.write("g", "y")
    assert not sandbox.files.get_info("g").metadata
    sh(sandbox, "mount -t tmpfs -o size=1M small /mnt", user="root")
    with pytest.raises(NotEnoughSpaceException):
        sandbox.files.write("/mnt/big", bytes(2**23))


def test_an_upload_that_breaks_off_leaves_a_partial_file_in_place_of_the_old(server, sandbox):
    sandbox.files.write("f", "the old content")

    def breaking():
        yield b"x" * 2**16
        eventually(lambda: sandbox.files.get_info("f").size > 100)
        raise KeyError

    with pytest.raises(KeyError):
        kind = {"Content-Type": "application/octet-stream"}
        server.envd(sandbox, "POST", "/files?path=f", kind, content=breaking())
    assert set(sandbox.files.read("f")) == {"x"}


def test_downloads_honour_ranges_and_if_modified_since(server, sandbox):
    content = random.Random(1).randbytes(600_000)
    sandbox.files.write("f.png", content)

    def get(**headers):
        return server.envd(
            sandbox,
            "GET",
            "/files?path=f.png",
            {name.replace("_", "-"): value for name, value in headers.items()},
        )

    for text, expected in (
        ("2-4", content[2:5]),
        ("262000-", content[262000:]),
        ("-3", content[-3:]),
    ):
        reply = get(range=f"bytes={text}")
        assert (reply.status_code, reply.content) == (206, expected)
    assert get(range="bytes=-3").headers["content-range"] == "bytes 599997-599999/600000"
    assert get(range="bytes=600000-").status_code == 416
    whole = get()
    assert whole.headers["content-type"] == "image/png"
    assert get(if_modified_since=whole.headers["last-modified"]).status_code == 304


@pytest.mark.parametrize(
    ("headers", "body", "cause"),
    [
        ({"Content-Type": "text/plain"}, b"x", "multipart/form-data"),
        ({"Content-Type": "multipart/form-data"}, b"x", "boundary"),
        (
            {"Content-Type": "multipart/form-data; boundary=b"},
            b"--b\r\n" + b"h" * 10**6,
            "multipart",
        ),
        (
            {"Content-Type": "application/octet-stream", "Content-Encoding": "gzip"},
            b"plain",
            "gzip",
        ),
        ({"Content-Type": "application/octet-stream", "X-Metadata-A": "x" * 5000}, b"", "metadata"),
    ],
    ids=range(5),
)
def test_a_bad_upload_names_its_cause(server, sandbox, headers, body, cause):
    reply = server.envd(sandbox, "POST", "/files?path=f", headers, content=body).json()
    assert reply["code"] == 400 and cause in reply["message"]


def test_signed_urls_open_one_operation_on_one_path(sandbox):
    with httpx.Client(verify=trusting(), trust_env=False) as client:
        upload, download = (
            sandbox.upload_url("a b", use_signature_expiration=60),
            sandbox.download_url("a b"),
        )
        assert client.post(upload, files={"file": ("ignored", b"content")}).status_code == 200
        assert client.get(download).content == b"content"
        assert client.get(upload).json()["message"] == "invalid signature"
        assert client.post(download, files={"file": b""}).status_code == 401
        assert (
            client.get(httpx.URL(download).copy_set_param("path", "/etc/shadow")).status_code == 401
        )
        assert (
            "expired" in client.get(sandbox.download_url("a b", use_signature_expiration=-5)).text
        )


def test_an_upload_is_three_events(sandbox):
    sandbox.files.make_dir("w")
    watch = sandbox.files.watch_dir("w", include_entry=True)
    sandbox.files.write("w/f", "x")
    events = watch.get_new_events()
    assert [each.type.value for each in events] == ["create", "chmod", "write"]
    assert events[-1].entry.size == 1
    sandbox.files.rename("w/f", "w/g")
    assert [(each.name, each.type.value) for each in watch.get_new_events()] == [
        ("f", "rename"),
        ("g", "create"),
    ]
    watch.stop()


async def test_recursive_watches_report_relative_paths(sandbox):
    sandbox.files.make_dir("w")
    polled, streamed = sandbox.files.watch_dir("w", recursive=True), []
    streaming = await (await AsyncSandbox.connect(sandbox.sandbox_id)).files.watch_dir(
        "w", streamed.append, recursive=True
    )
    collected = []

    def created(events):
        return [each.name for each in events if each.type is FilesystemEventType.CREATE]

    async def both_report(*names):
        collected.extend(polled.get_new_events())
        assert created(collected) == list(names)
        await asyncio.to_thread(eventually, lambda: created(streamed) == list(names))

    sandbox.files.write("w/a/b/file", "x")
    await both_report("a", "a/b", "a/b/file")
    sh(sandbox, "mv w/a w/c")
    await both_report("a", "a/b", "a/b/file", "c")
    sh(sandbox, "touch w/c/b/later")
    await both_report("a", "a/b", "a/b/file", "c", "c/b/later")
    await streaming.stop()


def test_files_are_composed_whole_or_not_at_all(server, sandbox):
    def compose(sources, destination="whole", **more):
        body = {"source_paths": sources, "destination": destination, **more}
        return server.envd(sandbox, "POST", "/files/compose", json=body)

    def names(directory):
        return sh(sandbox, f"ls -A {directory}").split()

    parts = {"a": random.Random(1).randbytes(3 * 2**20), "empty": b"", "b": b"end", "whole": b"old"}
    sandbox.files.write_files([{"path": name, "data": data} for name, data in parts.items()])
    small = "mkdir /small; mount -t tmpfs -o size=1m small /small; echo old > /small/whole"
    sh(
        sandbox,
        f"{small}; cd /home/user; mkdir dir; ln -s gone dangling; ln -s . here",
        user="root",
    )
    before = names("~")
    for reply, status, words in [
        (compose([]), 400, "must not be empty"),
        (compose("a"), 400, "invalid request"),
        (compose(["a"], ""), 400, "destination is required"),
        (compose(["a"], "~other/x"), 400, "another user's home"),
        (compose(["a", "~/whole"]), 400, "same as destination"),
        (compose(["new"], "new"), 400, "same as destination"),
        (compose(["a", "dir"]), 400, "not a regular file: dir"),
        (compose(["a", "/dev/zero"]), 400, "not a regular file"),
        (compose(["a"], username="nobody2"), 401, "invalid username"),
        (compose(["a", "gone"]), 404, "not found: gone"),
        (compose(["a", "dangling"]), 404, "not found: dangling"),
        (compose(["b"], "dir"), 500, "is a directory"),
        (compose(["b", "/proc/self/mem"]), 500, "input/output error"),
        (compose(["b", "a"], "/small/whole"), 507, "no space"),
    ]:
        assert reply.status_code == status and words in reply.json()["message"], reply.text
    assert names("~") == before and names("/small") == ["whole"]
    assert sh(sandbox, "cat /small/whole whole") == "old\nold"

    done = compose(["a", "empty", "~/b", "b"])
    assert done.json() == {"name": "whole", "type": "file", "path": "/home/user/whole"}
    assert set(before) - set(names("~")) == {"a", "empty", "b"}
    assert compose(["here/whole"]).status_code == 200  # Its own source, by another path.
    assert sandbox.files.read("whole", "bytes") == parts["a"] + b"endend"
    assert sandbox.files.get_info("whole").owner == "user"
    assert compose(["/small/whole"], "new/x", username="root").json()["path"] == "/root/new/x"
    assert sandbox.files.get_info("/root/new/x").owner == "root" and not names("/small")

    sh(sandbox, "truncate -s 8G huge")
    before, body = names("~"), b'{"source_paths": ["huge"], "destination": "whole"}'
    head = f"POST /files/compose HTTP/1.1\r\nhost: {sandbox.get_host(49983)}\r\n"
    head += f"x-access-token: {server.token(sandbox)}\r\ncontent-length: {len(body)}\r\n\r\n"
    with server.tls_socket() as leaving:
        leaving.sendall(head.encode() + body)
        eventually(lambda: names("~") != before)
    eventually(lambda: names("~") == before)
    assert sandbox.files.get_info("whole").size == len(parts["a"]) + 6
