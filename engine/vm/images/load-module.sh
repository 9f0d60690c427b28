#!/.runtime/bin/busybox sh
# The kernel's module loader. The modules are on the runtime drive, whatever the root disk holds.
export PATH=/.runtime/bin
exec unshare -m sh -c '
    mount -t proc proc /.runtime/proc
    exec chroot /.runtime /bin/busybox modprobe "$@"' sh "$@"
