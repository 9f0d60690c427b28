#!/.runtime/bin/busybox sh
# Restarts envd with nothing from the root disk, from which the user may have removed anything.
while true; do
    /.runtime/lib/ld.so --inhibit-cache --library-path /.runtime/lib \
        /.runtime/bin/python3 -I -S -B -X utf8 -m envd < /dev/null > /dev/console 2>&1
    /.runtime/bin/sleep 0.1
done
