apt_install ca-certificates curl g++ gh git git-lfs jq less make nano openssh-client procps python-is-python3 python3 \
    python3-dev python3-pip python3-venv ripgrep unzip vim-tiny xz-utils
# The whole system is disposable, so `pip install` need not ask for a venv.
rm -f /usr/lib/python3*/EXTERNALLY-MANAGED
