# Debian's Node is too old for today's agents. conda-forge's build runs on any glibc from 2.28 on.
python3 -m pip install --quiet --no-cache-dir --root-user-action=ignore --target /tmp/installer py-rattler==0.30.0
XDG_CACHE_HOME=/tmp/installer PYTHONPATH=/tmp/installer python3 - <<'PYTHON'
import asyncio, rattler

async def install():
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], ["nodejs 24.*"], virtual_packages=machine)
    await rattler.install(packages, "/opt/node", show_progress=False)

asyncio.run(install())
PYTHON
ln -sf /opt/node/bin/node /opt/node/bin/npm /opt/node/bin/npx /usr/local/bin/
npm install --global --prefix /usr/local --cache /tmp/installer/npm --no-fund --loglevel error pnpm@10
rm -rf /tmp/installer
