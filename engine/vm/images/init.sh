# PID 1 at first. It sets the guest up, and hands over to systemd if the disk has one.
# The kernel's command line supplies $guest_address and $host_address.
export PATH=/.runtime/bin
mkdir -p /dev/pts /dev/shm /dev/mqueue
mount -t mqueue -o nosuid,nodev,noexec mqueue /dev/mqueue
mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts /dev/pts
mount -t tmpfs -o nosuid,nodev shm /dev/shm
mount -t tmpfs -o nosuid,nodev,mode=755 run /run
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -m 700 /run/envd
mkdir -m 1777 /run/lock
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
chmod 666 /dev/fuse
# Opening these loads their modules.
mkdir /dev/net
mknod -m 666 /dev/net/tun c 10 200
mknod -m 660 /dev/loop-control c 10 237

# envd rewrites these for each sandbox, which is much quicker in memory than on the disk.
tr -d - < /proc/sys/kernel/random/uuid > /run/envd/machine-id
cat /proc/sys/kernel/random/boot_id > /run/envd/boot_id
[ -f /etc/machine-id ] && mount --bind /run/envd/machine-id /etc/machine-id
mount --bind /run/envd/boot_id /proc/sys/kernel/random/boot_id
# A user namespace may mount a /proc only while there is one with nothing hidden in it.
mkdir /run/envd/proc
mount -t proc proc /run/envd/proc

[ -e /etc/mtab ] || ln -sf ../proc/self/mounts /etc/mtab
read -r kernel < /proc/sys/kernel/osrelease
if [ -d /lib ] && [ ! -e "/lib/modules/$kernel" ]; then
    mkdir -p /lib/modules
    ln -s "/.runtime/lib/modules/$kernel" /lib/modules
fi

[ -s /etc/hostname ] && hostname -F /etc/hostname
echo 1 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6
ip link set lo up
ip address add "${guest_address:?}/30" dev eth0
ip link set eth0 up
ip route add default via "${host_address:?}"

echo /.runtime/bin/load-module > /proc/sys/kernel/modprobe
echo 1024 > /proc/sys/fs/inotify/max_user_instances
echo 524288 > /proc/sys/fs/inotify/max_user_watches
echo 131072 > /proc/sys/fs/inotify/max_queued_events
echo 0 > /proc/sys/net/ipv4/ip_unprivileged_port_start
echo "0 2147483647" > /proc/sys/net/ipv4/ping_group_range
# An idle guest should wake as seldom as it can.
echo 0 > /proc/sys/vm/compaction_proactiveness
echo 10 > /proc/sys/vm/stat_interval
echo 0 > /proc/sys/kernel/watchdog
ulimit -n 65536

# Commands and services get what memory is left and yield the CPU, so that envd always answers and
# the out-of-memory killer chooses among them alone. The names are those that systemd would give.
available_kib=$(awk '/^MemAvailable/ { print $2 }' /proc/meminfo)
limit=$((available_kib > 81920 ? available_kib - 40960 : available_kib / 2))K
echo "+cpu +memory" > /sys/fs/cgroup/cgroup.subtree_control
mkdir -p /sys/fs/cgroup/system.slice/commands
echo "$limit" > /sys/fs/cgroup/system.slice/memory.max

for systemd in /usr/lib/systemd/systemd /lib/systemd/systemd; do
    # One that does not run, or is too old for these cgroups, must not cost the user the disk.
    version=$("$systemd" --version 2> /dev/null | awk '{ print $2; exit }')
    if [ "$version" -ge 239 ] 2> /dev/null; then
        cp -a /.runtime/run/. /run
        printf '[Slice]\nMemoryMax=%s\n' "$limit" > /run/systemd/memory-limit.conf
        export PATH=/usr/sbin:/usr/bin:/sbin:/bin
        exec "$systemd" --unit=sandbox.target --show-status=no
    fi
done

# Without it, this shell reaps orphans while it waits for envd.
mkdir /sys/fs/cgroup/envd.service
echo 2000 > /sys/fs/cgroup/envd.service/cpu.weight
echo 32M > /sys/fs/cgroup/envd.service/memory.min
echo $$ > /sys/fs/cgroup/envd.service/cgroup.procs
exec /.runtime/bin/run-envd
