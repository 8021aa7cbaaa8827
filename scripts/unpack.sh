#!/bin/sh
# Usage: unpack.sh FOLDER PACKAGE...
# Fetches Debian packages and unpacks them, without root. It keeps package lists of its own, since a fresh machine may
# have none.
set -eu

cd "$1"
shift
mkdir -p lists/partial cache
fetch() {
    apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache" -o "APT::Sandbox::User=$(id -un)" "$@" \
        >/dev/null 2>&1
}
fetch download "$@" || { fetch update || true; fetch download "$@"; }
for package in ./*.deb; do
    dpkg-deb --extract "$package" .
done
rm -r lists cache ./*.deb
