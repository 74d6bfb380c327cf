#!/bin/bash
if [ "$(curl -s localhost:8080/hello)" = hello ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
