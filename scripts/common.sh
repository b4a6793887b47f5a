# shellcheck shell=bash
# Sourced by the other scripts: goes to the checkout's root, and installs what is missing.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PATH=$PATH:/usr/sbin:/sbin:${CARGO_HOME:-$HOME/.cargo}/bin

say() { printf '\n== %s\n' "$*"; }
fail() {
    printf '%s: %s\n' "$0" "$*" >&2
    exit 1
}

# need_root WHY: fills the array `root` with what to put before a command that needs root.
root=()
need_root() {
    [[ $EUID -ne 0 ]] || return 0
    command -v sudo >/dev/null || fail "root is needed to $1, and there is no sudo"
    say "Using sudo to $1"
    sudo true
    root=(sudo)
}

# need COMMAND:PACKAGE...: installs the Debian package of each command (or file) that is missing.
need() {
    local pair missing=()
    for pair; do
        command -v "${pair%%:*}" >/dev/null || [[ ${pair%%:*} == /* && -e ${pair%%:*} ]] ||
            missing+=("${pair#*:}")
    done
    [[ ${#missing[@]} -gt 0 ]] || return 0
    command -v apt-get >/dev/null || fail "please install these, by Debian's names: ${missing[*]}"
    need_root "install ${missing[*]}"
    "${root[@]}" apt-get update -qq
    "${root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

need_lint_tools() {
    need shellcheck:shellcheck /usr/share/doc/python3-venv:python3-venv
}

need_test_tools() {
    need ip:iproute2 ethtool:ethtool curl:curl ping:iputils-ping ab:apache2-utils strace:strace \
        nft:nftables tcpdump:tcpdump dnsmasq:dnsmasq-base dhclient:isc-dhcp-client \
        /usr/share/doc/busybox-static:busybox-static /usr/bin/python3:python3 openssl:openssl \
        /usr/share/doc/python3-websockets:python3-websockets /usr/share/doc/python3-grpcio:python3-grpcio \
        iptables-legacy:iptables ufw:ufw tshark:tshark wrk:wrk systemd-nspawn:systemd-container \
        /usr/share/doc/python3-prometheus-client:python3-prometheus-client ssh:openssh-client
}

# The tests start these servers themselves, so none may run as a system service. redis-tools has Redis's
# program without a service, and PostgreSQL's service runs nothing unless its package creates a cluster.
need_databases() {
    need redis-check-rdb:redis-tools
    ! compgen -G '/usr/lib/postgresql/*/bin/postgres' >/dev/null || return 0
    local setting=/etc/postgresql-common/createcluster.d/usnet-tests.conf
    need_root "keep PostgreSQL's package from creating a cluster"
    "${root[@]}" mkdir --parents "${setting%/*}"
    echo 'create_main_cluster = false' | "${root[@]}" tee "$setting" >/dev/null
    need /usr/share/doc/postgresql:postgresql
    "${root[@]}" rm "$setting"
}

need_guest_tools() {
    need qemu-system-x86_64:qemu-system-x86 /usr/share/doc/busybox-static:busybox-static cpio:cpio \
        depmod:kmod xz:xz-utils wg:wireguard-tools
}

# start_background COMMAND...: runs the command in the background, and saves its output. One at a time.
background_pid='' background_log=''
start_background() {
    background_log=$(mktemp)
    "$@" >"$background_log" 2>&1 &
    background_pid=$!
    trap '[[ -z $background_pid ]] || pkill --parent "$background_pid" || true; rm -f "$background_log"' EXIT
}

# finish_background: waits for that command, if any, shows its output, and fails if it failed.
finish_background() {
    [[ -n $background_pid ]] || return 0
    local status=0
    wait "$background_pid" || status=$?
    cat "$background_log"
    rm "$background_log"
    background_pid=''
    return "$status"
}

# need_rust: ensures that a linker and a new enough Rust exist, and sets `target` to cargo's directory.
need_rust() {
    need cc:gcc /usr/include/stdio.h:libc6-dev
    local wanted found
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    found=$(rustc --version 2>/dev/null | cut -d' ' -f2) || true
    if ! printf '%s\n' "$wanted" "${found:-0}" | sort --check=quiet --version-sort; then
        say "Installing Rust $wanted for this user"
        if command -v rustup >/dev/null; then
            rustup toolchain install --profile default "$wanted"
        else
            need curl:curl update-ca-certificates:ca-certificates
            curl --proto '=https' --fail --silent --show-error https://sh.rustup.rs |
                sh -s -- -y --no-modify-path --default-toolchain "$wanted" ||
                fail "please install Rust $wanted or later; see https://rustup.rs"
        fi
        PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
        export RUSTUP_TOOLCHAIN=$wanted
    fi
    target=$(cargo metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
    export target
}
