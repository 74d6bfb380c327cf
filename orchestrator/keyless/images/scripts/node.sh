# Debian's Node is too old for today's agents. conda-forge's build runs on any glibc from 2.28 on.
XDG_CACHE_HOME=/tmp/installer PYTHONPATH=/tmp/installer python3 - <<'PYTHON'
import asyncio, rattler

async def install():
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], ["nodejs 24.*"], virtual_packages=machine)
    await rattler.install(packages, "/opt/node", show_progress=False)

asyncio.run(install())
PYTHON
ln -sf /opt/node/bin/node /opt/node/bin/npm /opt/node/bin/npx /usr/local/bin/
rm -rf /tmp/installer
