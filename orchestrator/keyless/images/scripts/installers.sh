export PIP_QUIET=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
python3 -m pip install uv
python3 -m pip install --target /tmp/installer py-rattler==0.30.0
