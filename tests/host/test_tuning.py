"""Applies the kernel tuning from docs/deploy.md. The other tests use Debian's defaults."""

from tests.support.guest import sh
from tests.support.manual import block
from tests.support.neighbours import create
from tests.support.service import DATA


def test_a_stop_leaves_nothing_and_the_next_start_tunes_the_kernel(service):
    host = service.host
    host.run("systemctl stop e2b-compat")
    assert service.status("Result") == "success"
    assert DATA not in host.run("cat /proc/mounts; losetup")
    assert not service.vms()
    assert "sandboxes" not in host.run("ls /sys/fs/cgroup")

    host.write("/etc/systemd/system/e2b-compat.service.d/override.conf", block("ExecStartPre"))
    host.run("systemctl daemon-reload; systemctl start e2b-compat")
    service.wait_until_ready()
    options = host.run("findmnt -no OPTIONS /sys/fs/cgroup").split(",")
    assert {"favordynmods", "nsdelegate"} <= set(options)
    assert host.run("cat /sys/module/kvm/parameters/min_timer_period_us") == "1000"
    assert sh(create(), "sleep 0.1; echo awake") == "awake"
