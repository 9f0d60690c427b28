# Lets pip install over Debian's Python packages. apt runs this after each change.
rm -f /usr/lib/python3*/EXTERNALLY-MANAGED
cd /usr/lib/python3/dist-packages || exit 0

# pip tries to delete metadata of the older form, which `user` may not. So it gets the newer one.
for old in *.egg-info; do
    [ -f "$old/PKG-INFO" ] || continue
    new=${old%.egg-info}.dist-info
    rm -rf "$new"
    mv "$old" "$new"
    mv "$new/PKG-INFO" "$new/METADATA"
    echo "$PWD/$old" > "$new/debian-path"
done

# pip refuses to replace a package that has no list of files. Given an empty list it removes
# nothing, and its own copy in /usr/local comes first on the path.
for package in *.dist-info; do
    if [ -f "$package/debian-path" ]; then
        dpkg --search "$(cat "$package/debian-path")" > /dev/null 2>&1 || rm -r "$package"
    fi
    if [ -e "$package/METADATA" ]; then
        touch "$package/RECORD"
    else
        rm -rf "$package" # apt has removed all of it but our list.
    fi
done
