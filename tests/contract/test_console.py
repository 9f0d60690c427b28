"""The console's ways into a guest, on each VMM."""

from tests.support.console_client import Client, read_until


def test_the_console_has_a_terminal_files_and_ports(server, sandbox):
    guest = f"/guests/{sandbox.sandbox_id}"
    with Client(server.domain) as client:
        client.sign_in(server.api_key)
        client.put(f"{guest}/file?path=number", content=b"41").raise_for_status()
        with client.terminal(sandbox) as socket:
            socket.send(b"echo $(($(< number) + 1))nd | tee answer; echo {is,saved}\n")
            read_until(socket, b"is saved")
        assert client.get(f"{guest}/file?path=answer").text == "42nd\n"
        assert '"name":"answer"' in client.get(f"{guest}/directory?path=~").text
        assert [each["port"] for each in client.get(f"{guest}/ports").json()] == [22]
