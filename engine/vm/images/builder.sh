#!/.runtime/bin/busybox sh
exec /.runtime/lib/ld.so --inhibit-cache --library-path /.runtime/lib \
    /.runtime/bin/python3 -I -S -B -X utf8 -m envd.builder
