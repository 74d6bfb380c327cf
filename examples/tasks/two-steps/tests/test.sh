#!/bin/bash
if diff /tests/expected /app/answer; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
