"""Placeholders: a key's public prefix and length, and otherwise random."""

import random
import string

MIN_RANDOM_CHARACTERS = 8

# Longer prefixes come before the shorter ones that they start with.
_WELL_KNOWN_PREFIXES = (
    *(b"sk-ant-api03-", b"sk-ant-oat01-", b"sk-ant-admin01-", b"sk-ant-"),
    *(b"sk-proj-", b"sk-svcacct-", b"sk-admin-", b"sk-or-v1-", b"sk-"),
    *(b"github_pat_", b"ghp_", b"gho_", b"ghu_", b"ghs_", b"ghr_", b"glpat-"),
    *(b"sk_live_", b"sk_test_", b"rk_live_", b"rk_test_", b"xoxb-", b"xoxp-", b"xapp-"),
    *(b"AIza", b"ya29.", b"AKIA", b"ASIA", b"hf_", b"npm_", b"pypi-", b"gsk_", b"xai-", b"pplx-"),
)


def well_known_prefix(value: bytes) -> bytes:
    return next((prefix for prefix in _WELL_KNOWN_PREFIXES if value.startswith(prefix)), b"")


def make_placeholder(prefix: bytes, length: int) -> bytes:
    count = max(length - len(prefix), MIN_RANDOM_CHARACTERS)
    return (
        prefix
        + "".join(random.SystemRandom().choices(string.ascii_letters + string.digits, k=count)).encode()
    )
