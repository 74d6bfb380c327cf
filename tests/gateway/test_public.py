import ast
import subprocess
import sys
from pathlib import Path

import pytest

import keyless_gateway
from keyless_gateway import Facts, Sighting, admit
from keyless_gateway.errors import StaleGrant
from keyless_gateway.secrets import escapes
from keyless_policies.decide import Request
from tests.support.bench import gateway
from tests.support.pki import HOST, KEY

UNPATCHED = """
import inspect, sys
import mitmproxy.proxy.layers

def members():
    modules = [module for name, module in sys.modules.items() if name.startswith(("mitmproxy", "h2", "h11", "wsproto"))]
    holders = [*modules, *(each for module in modules for each in vars(module).values() if inspect.isclass(each))]
    return {(id(holder), name): value for holder in holders for name, value in vars(holder).items() if callable(value)}

before = members()
import keyless_gateway.connection, keyless_gateway.proxy
after = members()
print(len(before) > 1000, [name for (holder, name), value in before.items() if after[holder, name] is not value])
"""


def python(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True).strip()


def test_nothing_patches_mitmproxy_for_the_whole_process():
    assert python(UNPATCHED) == "True []"


def test_a_verdict_and_a_log_need_neither_trio_nor_mitmproxy():
    program = "import sys; from keyless_gateway import advised, read_rows; print({'trio', 'mitmproxy'} & {*sys.modules})"
    assert python(program) == "set()"


def test_the_names_that_type_checkers_see_are_the_public_ones():
    tree = ast.parse(Path(keyless_gateway.__file__).read_text())
    seen = [each.asname for each in ast.walk(tree) if isinstance(each, ast.alias) and each.asname]
    assert sorted(seen) == sorted(" ".join(keyless_gateway._PUBLIC.values()).split())
    assert all(hasattr(keyless_gateway, name) for name in seen)


async def test_the_vault_unwraps_only_what_a_current_grant_names():
    policy = {"secrets": {"TOKEN": {"to": HOST, "in": ["header", "body"]}}}
    async with gateway(policy) as bench:
        vault, swap, text = (
            bench.session.vault,
            Sighting("TOKEN", "header", "authorization"),
            bench.placeholder.encode(),
        )
        request = Request(HOST, 443, "POST", "/")
        grant, unread = (
            admit(vault.snapshot, request, Facts((swap,), has_body=each)) for each in (False, True)
        )
        assert vault.swap(grant, swap, text, bytes) == KEY.encode()
        for arguments in (
            (unread, swap, text, bytes),
            (grant, Sighting("TOKEN", "body"), text, bytes),
            (grant, swap, text, escapes.for_xml),
        ):
            with pytest.raises(StaleGrant):
                vault.swap(*arguments)
        await bench.change(policy)
        with pytest.raises(StaleGrant):
            vault.swap(grant, swap, text, bytes)
