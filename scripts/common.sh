# Shared by the set-up scripts.

say() { echo "setup: $*" >&2; }

fail() {
    say "$*"
    exit 1
}

is_debian() { grep -Eqs '^(ID|ID_LIKE)=.*(debian|ubuntu)' /etc/os-release; }

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

# Root is not asked. Anyone else is, before anything runs under sudo.
agree() {
    [ "$(id -u)" = 0 ] && return
    [ -t 0 ] || fail "this needs a yes, and there is no terminal to ask on: $1"
    local answer
    read -r -p "setup: $1 This uses sudo. [y/N] " answer
    [[ $answer == [yY]* ]] || fail "stopped, as you wish"
}

apt_install() {
    say "installing $*"
    # A broken third-party source fails the update, and need not stop the install.
    as_root apt-get update -qq || true
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
}

engine_answers() { "$@" .venv/bin/python -c 'import docker; docker.from_env(timeout=10).ping()' 2>/dev/null; }
