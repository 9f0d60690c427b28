# PID 1. It sets the guest up, then reaps orphans while it waits for envd, and restarts it.
# The kernel's command line supplies $guest_address and $host_address.
export PATH=/.runtime/bin
mkdir -p /dev/pts /dev/shm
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

# Each sandbox gets its own, and a write to memory is much quicker than one to the disk.
: > /run/envd/machine-id
[ -f /etc/machine-id ] && mount --bind /run/envd/machine-id /etc/machine-id

[ -s /etc/hostname ] && hostname -F /etc/hostname
echo 1 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6
ip link set lo up
ip address add "$guest_address/30" dev eth0
ip link set eth0 up
ip route add default via "$host_address"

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

# User processes get what memory is left and yield the CPU, so that envd always answers and the
# out-of-memory killer chooses among them alone.
cd /sys/fs/cgroup
echo "+cpu +memory" > cgroup.subtree_control
mkdir envd workload
echo 2000 > envd/cpu.weight
echo 32M > envd/memory.min
available_kib=$(awk '/^MemAvailable/ { print $2 }' /proc/meminfo)
echo "$((available_kib > 65536 ? available_kib - 32768 : available_kib / 2))K" > workload/memory.max
echo $$ > envd/cgroup.procs
cd /

while true; do
    /.runtime/lib/ld.so --inhibit-cache --library-path /.runtime/lib \
        /.runtime/bin/python3 -I -S -B -X utf8 -m envd < /dev/null
    sleep 0.1
done
