"""envd's routes as clients other than the SDK use them."""

import os
from pathlib import Path

import pytest
from connectrpc.code import Code
from connectrpc.errors import ConnectError
from e2b.envd.filesystem import filesystem_pb as fs
from e2b.envd.filesystem.filesystem_connect import FilesystemClientSync
from e2b.envd.process import process_pb as ps
from e2b.envd.process.process_connect import ProcessClientSync
from protobuf import Oneof
from pyqwest import SyncClient, SyncHTTPTransport

from tests.support.guest import sh
from tests.support.waiting import eventually


def binary_client(kind, sandbox, **options):
    """Unless told otherwise, it sends gzipped protobuf."""
    transport = SyncHTTPTransport(tls_ca_cert=Path(os.environ["SSL_CERT_FILE"]).read_bytes())
    return kind(f"https://{sandbox.get_host(49983)}", http_client=SyncClient(transport), **options)


def use_processes(client, call):
    def stdin(data):
        return ps.ProcessInput(input=Oneof("stdin", data))

    def start(script, **fields):
        config = ps.ProcessConfig(cmd="/bin/sh", args=["-c", script], envs={"A": "é"})
        events = client.start(ps.StartRequest(process=config, **fields), **call)
        pid = next(events).event.event.value.pid
        return ps.ProcessSelector(selector=Oneof("pid", pid)), events

    def finish(events):
        *before, end = (each.event.event for each in events)
        output = b"".join(each.value.output.value for each in before if each.field == "data")
        return output, end.value

    data = bytes(range(256)) * 1024
    cat, events = start("echo $A; cat; exit 3", tag="cat")
    (listed,) = client.list(ps.ListRequest(), **call).processes
    assert (listed.pid, listed.tag, listed.config.envs["A"]) == (cat.selector.value, "cat", "é")
    client.send_input(ps.SendInputRequest(process=cat, input=stdin(data)), **call)
    inputs = [
        Oneof("start", ps.StreamInputRequest.StartEvent(process=cat)),
        Oneof("keepalive", ps.StreamInputRequest.KeepAlive()),
        *(Oneof("data", ps.StreamInputRequest.DataEvent(input=stdin(x))) for x in (data, b"!")),
    ]
    client.stream_input((ps.StreamInputRequest(event=each) for each in inputs), **call)
    client.close_stdin(ps.CloseStdinRequest(process=cat), **call)
    output, end = finish(events)
    assert output == "é\n".encode() + 2 * data + b"!" and (end.exit_code, end.exited) == (3, True)

    shell, events = start("read x; stty size; sleep 999", pty=ps.PTY(size=ps.PTY.Size(cols=9)))
    events.close()
    pinging = {"headers": call["headers"] | {"Keepalive-Ping-Interval": "1"}}
    events = client.connect(ps.ConnectRequest(process=shell), **pinging)
    assert [next(events).event.event.field for _ in range(2)] == ["start", "keepalive"]
    size, enter = ps.PTY.Size(cols=100, rows=30), ps.ProcessInput(input=Oneof("pty", b"\n"))
    client.update(ps.UpdateRequest(process=shell, pty=ps.PTY(size=size)), **call)
    client.send_input(ps.SendInputRequest(process=shell, input=enter), **call)
    shown = b""
    while b"30 100" not in shown:
        event = next(events).event.event
        shown += event.value.output.value if event.field == "data" else b""
    client.send_signal(ps.SendSignalRequest(process=shell, signal=ps.Signal.SIGKILL), **call)
    assert finish(events)[1].exit_code == -1
    assert not client.list(ps.ListRequest(), **call).processes
    with pytest.raises(ConnectError) as failure:
        nobody = ps.ProcessSelector(selector=Oneof("tag", "nobody"))
        next(client.connect(ps.ConnectRequest(process=nobody), **call))
    assert failure.value.code is Code.NOT_FOUND


def use_files(client, call):
    def changes():
        return client.get_watcher_events(fs.GetWatcherEventsRequest(watcher_id=watcher), **call)

    made = client.make_dir(fs.MakeDirRequest(path="top/é"), **call).entry
    assert (made.path, made.type, made.mode) == ("/home/user/top/é", fs.FileType.DIRECTORY, 0o755)
    assert client.stat(fs.StatRequest(path="top/é"), **call).entry == made
    assert made.modified_time.seconds > 10**9
    watch = client.watch_dir(fs.WatchDirRequest(path="top", include_entry=True), **call)
    assert next(watch).event.field == "start"
    watcher = client.create_watcher(fs.CreateWatcherRequest(path="top"), **call).watcher_id
    assert not changes().events
    moved = client.move(fs.MoveRequest(source="top/é", destination="top/b"), **call)
    assert moved.entry.name == "b"
    renamed = next(watch).event.value
    assert (renamed.name, renamed.type) == ("é", fs.EventType.RENAME)
    assert eventually(lambda: changes().events)[0].name == "é"
    watch.close()
    client.remove_watcher(fs.RemoveWatcherRequest(watcher_id=watcher), **call)
    many = client.list_dir(fs.ListDirRequest(path="many"), **call).entries
    assert [each.name for each in many] == [f"{n:0200}" for n in range(700)]
    client.remove(fs.RemoveRequest(path="top"), **call)
    with pytest.raises(ConnectError) as failure:
        client.stat(fs.StatRequest(path="top"), **call)
    assert failure.value.code is Code.NOT_FOUND


def test_every_rpc_method_speaks_protobuf_plain_or_gzipped(server, sandbox):
    sh(sandbox, "mkdir many; cd many; touch $(printf '%0200d ' {0..699})")
    call = {"headers": {"X-Access-Token": server.token(sandbox)}}
    for options in ({"send_compression": None}, {}):
        use_processes(binary_client(ProcessClientSync, sandbox, **options), call)
        use_files(binary_client(FilesystemClientSync, sandbox, **options), call)

    def raw(method, content):
        headers = {"Content-Type": "application/proto"}
        return server.envd(sandbox, "POST", f"/process.Process/{method}", headers, content=content)

    assert raw("List", b"").headers["content-type"] == "application/proto"
    assert raw("SendInput", b"\n\5").json()["code"] == "invalid_argument"
    assert raw("Teleport", b"").json()["code"] == "unimplemented"


def test_envd_reports_variables_and_metrics_and_refuses_an_orchestrator(server, sandbox):
    def refusals():
        gaps = [each for each in server.get("/gaps") if each["what"] == feature]
        return sum(each["count"] for each in gaps if each["kind"] == "refused feature")

    assert server.envd(sandbox, "GET", "/envs").json()["E2B_SANDBOX_ID"] == sandbox.sandbox_id
    eventually(lambda: server.envd(sandbox, "GET", "/metrics").is_success)
    metrics = server.envd(sandbox, "GET", "/metrics").json()
    assert 0 < metrics["mem_used"] < metrics["mem_total"]
    assert metrics["cpu_count"] == sandbox.get_info().cpu_count

    feature = "Control of envd by an orchestrator"
    before = refusals()
    for path in ("/init", "/freeze", "/unfreeze", "/collapse", "/fsfreeze", "/fsthaw"):
        reply = server.envd(sandbox, "POST", path, json={})
        assert reply.status_code == 400 and reply.json()["message"].startswith(feature)
    assert server.envd(sandbox, "POST", "/init", {"X-Access-Token": "wrong"}).status_code == 401
    assert refusals() == before + 6
