import signal

from tests.support.waiting import eventually


def test_sighup_renews_the_certificate_while_a_command_streams_on(server, sandbox):
    def serial():
        with server.tls_socket() as sock:
            return sock.getpeercert()["serialNumber"]

    handle, before = sandbox.commands.run("cat", stdin=True, background=True), serial()
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: serial() != before)
    sandbox.commands.send_stdin(handle.pid, "still here")
    sandbox.commands.close_stdin(handle.pid)
    assert handle.wait().stdout == "still here"
