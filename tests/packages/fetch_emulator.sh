#!/usr/bin/env bash
# Unpacks QEMU into FOLDER/host, and Python for aarch64 into FOLDER/arm64, from Debian's packages.
# apt keeps its lists in FOLDER too, so this needs no root and changes nothing on the machine.
#
# Usage: fetch_emulator.sh FOLDER
set -euo pipefail
folder=$(realpath --canonicalize-missing "$1")

# Unpacks packages, with all that they depend on, into a subfolder.
unpack() {
    local root=$folder/$1 architecture=$2 packages=("${@:3}") state=$folder/apt
    rm -rf "$state" "$root"
    mkdir -p "$state/lists/partial" "$state/archives/partial" "$root"
    touch "$state/status"
    # The machine's hooks would clean and refresh its own caches.
    printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success >"$state/no-hooks"
    local apt=(
        apt-get -qq -c "$state/no-hooks"
        -o APT::Architecture="$architecture" -o APT::Architectures="$architecture"
        -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state"
    )
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends "${packages[@]}"
    for archive in "$state"/archives/*.deb; do
        dpkg-deb --extract "$archive" "$root"
    done
    rm -rf "$state"
}

unpack host "$(dpkg --print-architecture)" qemu-user-static
# NumPy needs the C++ library.
unpack arm64 arm64 python3 libstdc++6
