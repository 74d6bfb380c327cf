npm install --global --prefix /usr/local --cache /tmp/npm --no-fund --loglevel error pnpm@10
rm -rf /tmp/npm
