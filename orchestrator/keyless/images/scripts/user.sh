getent group 10001 >/dev/null || groupadd --gid 10001 sandbox
getent passwd 10001 >/dev/null || useradd --uid 10001 --gid 10001 --home-dir /home/sandbox --shell /bin/sh sandbox
install -d -o 10001 -g 10001 /home/sandbox /workspace
