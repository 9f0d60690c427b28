# Makes an image's files a working sandbox. It runs as root in the build's VM, after `user` is made.
set -e
inherited_path=$PATH
PATH=$PATH:/.runtime/bin

mkdir -p /root /code /usr/local/bin /etc/profile.d /var/tmp /tmp /bin
chmod 1777 /tmp /var/tmp
grep -qs '^root:' /etc/passwd || echo 'root:*:0:0::/root:/bin/bash' >> /etc/passwd
grep -qs '^root:' /etc/group || echo 'root:x:0:' >> /etc/group
[ -f /etc/machine-id ] || : > /etc/machine-id
rm -f /etc/hostname /etc/hosts /etc/resolv.conf
echo e2b.local > /etc/hostname
hostname e2b.local
printf '127.0.0.1 localhost\n127.0.1.1 e2b.local\n::1 localhost ip6-localhost\n' > /etc/hosts
printf 'nameserver 169.254.0.22\nsearch .\n' > /etc/resolv.conf

has() { PATH=$inherited_path:/usr/sbin:/sbin type "$1" &> /dev/null; }

# Each is a program, and the package that has it if that has another name.
install_missing() {
    local wanted missing=()
    for wanted in bash sudo curl git less jq socat iptables nft:nftables fusermount3:fuse3 "$@"; do
        has "${wanted%:*}" || missing+=("${wanted#*:}")
    done
    [ ${#missing[@]} != 0 ] || return 0
    echo "Installing ${missing[*]}"
    PATH=$inherited_path:/usr/sbin:/sbin install_packages "${missing[@]}" ||
        echo "Could not install ${missing[*]}; going on without. Build with skip_cache to try again"
}

if has apt-get; then
    install_packages() {
        apt-get update -qq -o Acquire::Retries=1 &&
            DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
                -o Dpkg::Use-Pty=0 "$@" > /dev/null &&
            apt-get clean
    }
    install_missing systemctl:systemd reboot:systemd-sysv dbus-daemon:dbus sshd:openssh-server \
        mount.nfs:nfs-common ping:iputils-ping ss:iproute2 pgrep:procps modprobe:kmod \
        update-ca-certificates:ca-certificates
elif has apk; then
    install_packages() { apk add --no-cache --quiet "$@"; }
    install_missing sshd:openssh mount.nfs:nfs-utils ss:iproute2 \
        update-ca-certificates:ca-certificates
elif has dnf; then
    install_packages() { dnf install -y -q "$@"; }
    install_missing systemctl:systemd sshd:openssh-server mount.nfs:nfs-utils ping:iputils \
        ss:iproute pgrep:procps-ng
elif has pacman; then
    install_packages() { pacman -Sy --noconfirm --needed "$@"; }
    install_missing systemctl:systemd sshd:openssh mount.nfs:nfs-utils ping:iputils ss:iproute2 \
        pgrep:procps-ng
fi

# What is still missing comes from the runtime drive.
[ -e /bin/bash ] || ln -sf /.runtime/bin/bash /bin/bash
has ls || busybox --install -s /bin
[ -e /bin/sh ] || ln -sf /.runtime/bin/busybox /bin/sh

# Some systems make keys of other kinds at each boot, which a template's sandboxes would share.
if [ -d /etc/ssh/sshd_config.d ]; then
    echo 'HostKey /etc/ssh/ssh_host_ed25519_key' > /etc/ssh/sshd_config.d/sandbox.conf
fi

echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
# pip and npm install globally as `user`.
chmod -R 777 /usr/local /code

# Every command is a login shell, whose profile would drop the PATH that the image or ENV sets.
touch /etc/profile
sed -i '1i inherited_path=$PATH' /etc/profile
echo 'PATH=${inherited_path:-$PATH}; unset inherited_path' > /etc/profile.d/00-path.sh
