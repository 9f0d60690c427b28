# The last step of a build, as at E2B. Only what differs is changed, which keeps the layer small.
set -e
PATH=/.runtime/bin
mkdir -p /home/user /usr/local /code
if owner=$(awk -F: '$1 == "user" { print $3, $4; exit }' /etc/passwd) && [ "$owner" ]; then
    set -- $owner
    find /home/user/ -xdev \( ! -user "$1" -o ! -group "$2" \) -exec chown -h "$1:$2" {} +
fi
find /usr/local/ /code/ -xdev ! -type l ! -perm -777 -exec chmod 777 {} +
