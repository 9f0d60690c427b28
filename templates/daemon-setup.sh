# Has sshd use the key that each sandbox is given, and start at the first connection to loopback.
if [ -f /etc/ssh/sshd_config ]; then
    rm -f /etc/ssh/ssh_host_*
    ln -s /run/ssh-host-key /etc/ssh/ssh_host_ed25519_key
    ln -s /run/ssh-host-key.pub /etc/ssh/ssh_host_ed25519_key.pub
    if [ -f /lib/systemd/system/ssh.socket ]; then
        mkdir -p /etc/systemd/system/ssh.socket.d
        printf '[Socket]\nListenStream=\nListenStream=127.0.0.1:22\nListenStream=[::1]:22\n' \
            > /etc/systemd/system/ssh.socket.d/loopback.conf
        systemctl --quiet disable ssh.service || true
        systemctl --quiet enable ssh.socket || true
    fi
fi

# These come with the NFS client, and would listen on every address. A mount starts what it needs.
if [ -f /lib/systemd/system/rpcbind.socket ]; then
    systemctl --quiet disable rpcbind.service rpcbind.socket nfs-client.target || true
fi
