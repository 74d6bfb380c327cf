if ! command -v apt-get >/dev/null; then
    echo "This base is not Debian or Ubuntu. Use it as it is, with --image." >&2
    exit 1
fi
[ -x /usr/bin/git ] && [ -x /usr/bin/curl ] && [ -x /usr/sbin/update-ca-certificates ] && [ -x /usr/sbin/useradd ] ||
    apt_install ca-certificates curl git passwd
# /opt/node has been copied in. An image's own Node stays if it is recent enough.
if node -e 'process.exit(parseInt(process.versions.node) < 22 ? 1 : 0)' 2>/dev/null; then
    case $(readlink -f "$(command -v node)") in /opt/node/*) ;; *) rm -r /opt/node ;; esac
else
    ln -sf /opt/node/bin/node /opt/node/bin/npm /opt/node/bin/npx /usr/local/bin/
fi
