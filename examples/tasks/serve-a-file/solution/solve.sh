#!/bin/bash
echo hello >hello
python3 -m http.server 8080 >/logs/agent/server.log 2>&1 &
curl -s --retry 20 --retry-connrefused --retry-delay 1 localhost:8080/hello
