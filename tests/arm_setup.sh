#!/bin/sh
# Unpacks Debian's Python for 64-bit Arm, and Arm wheels, for `make test-emulated`. It needs no root.
# Usage: arm_setup.sh FOLDER PIP REQUIREMENT...
set -eu
mkdir -p "$1"
folder=$(cd "$1" && pwd)
pip=$2
shift 2

# With lists and a status file of its own, apt takes this for an empty Arm system.
arm_apt() {
    apt-get --quiet -o APT::Architecture=arm64 -o APT::Architectures::=arm64 -o APT::Sandbox::User="$(id -un)" \
        -o Dir::State::Lists="$folder/lists" -o Dir::State::status="$folder/status" \
        -o Dir::Cache="$folder" -o Dir::Cache::archives="$folder/debs" -o Debug::NoLocking=true "$@"
}

mkdir -p "$folder/debs/partial" "$folder/lists/partial" "$folder/root"
: >"$folder/status"
arm_apt update
arm_apt install --yes --download-only --no-install-recommends python3 libstdc++6
for package in "$folder"/debs/*.deb; do
    dpkg --extract "$package" "$folder/root"
done
[ -e "$folder/root/lib" ] || ln -s usr/lib "$folder/root/lib" # from Debian 13, no package has /lib

version=$(readlink "$folder/root/usr/bin/python3")
rm -rf "$folder/site"
# pip reads a wheel's markers for this processor, and would add torch's CUDA libraries. Hence --no-deps.
"$pip" install --quiet --no-deps --only-binary :all: --target "$folder/site" --python-version "${version#python}" \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 "$@"
