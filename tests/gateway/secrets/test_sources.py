import os

import pytest

from keyless_gateway import Facts, Refusal, SecretError, Sighting, admit, limits, open_session
from keyless_policies.decide import Request
from keyless_policies.load import load_policy
from tests.support.pki import KEY


async def opened(source=None, environ=None, **settings):
    secret = {"to": ["a.test"], **({"from": source} if source else {}), **settings}
    policy = load_policy({"secrets": {"TOKEN": secret}})
    return await open_session(policy, {"PATH": os.defpath, **(environ or {})}, host_variables={})


def swapped(session, text, escape=bytes):
    vault, swap = session._session.vault, Sighting("TOKEN", "header", "authorization")
    return vault.swap(
        admit(vault.snapshot, Request("a.test", 443, "GET", "/"), Facts((swap,))), swap, text, escape
    )


def value(session):
    return swapped(session, session.placeholders["TOKEN"].encode()).decode()


@pytest.mark.parametrize("text", ["{}", "{}\n", "\ufeff{}\r\n", "  {} \n\n"])
async def test_files_and_commands_give_the_value_however_it_was_saved(text, tmp_path):
    (path := tmp_path / "key").write_bytes(text.format(KEY).encode())
    assert (
        value(await opened({"file": str(path)}))
        == value(await opened({"command": ["cat", str(path)]}))
        == KEY
    )


@pytest.mark.parametrize(
    "text",
    ["K={}", "\ufeffK={}\r\nB=2\r\n", 'export K = "{}" # note', "# c\nK=old\nK='{}'\n", "junk here\nK={}"],
)
async def test_dotenv_files_give_the_value_however_they_were_saved(text, tmp_path):
    (path := tmp_path / ".env").write_bytes(text.format(KEY).encode())
    assert value(await opened({"dotenv": str(path), "key": "K"})) == KEY


@pytest.mark.parametrize(
    ("content", "kind", "words"),
    [
        (None, "file", "cannot read"),
        (b" \n", "file", "is empty"),
        (f"{KEY}\nsecond line".encode(), "file", "line break"),
        (KEY.encode("utf-16"), "file", "UTF-8"),
        (b"x" * (limits.MIB + 1), "file", "over the limit"),
        (b"x" * (limits.SECRET_BYTES + 1), "file", f"limit of {limits.SECRET_BYTES}"),
        (b"short", "file", "scrub: false"),
        (f"token={KEY}".encode(), "dotenv", "key: token"),
        (f'TOKEN="{KEY}'.encode(), "dotenv", "line 1"),
        (b"TOKEN=", "dotenv", "is empty"),
    ],
    ids=range(10),
)
async def test_a_bad_source_is_named_and_never_quoted(content, kind, words, tmp_path):
    if content:
        (tmp_path / "key").write_bytes(content)
    with pytest.raises(SecretError, match=f"secret TOKEN .*{words}") as caught:
        await opened({kind: str(tmp_path / "key")})
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["sh", "-c", f"echo {KEY}; echo {KEY} >&2; exit 3"], "exited with 3"),
        (["pass show key"], "separate list items"),
        (["yes"], "over the limit"),
        (["sleep", "30"], "did not finish"),
    ],
)
async def test_a_failing_command_is_named_and_never_quoted(command, words, monkeypatch, capfd):
    monkeypatch.setattr(limits, "SECRET_COMMAND_SECONDS", 2)
    with pytest.raises(SecretError, match=words) as caught:
        await opened({"command": command})
    assert KEY not in str(caught.value) + repr(capfd.readouterr())


async def test_every_missing_secret_is_named_at_once():
    policy = load_policy({"secrets": {name: {"to": "a.test"} for name in ("ONE", "TWO")}})
    with pytest.raises(SecretError, match=r"ONE is not set.*\n.*TWO is empty"):
        await open_session(policy, {"TWO": ""}, host_variables={})


async def test_a_placeholder_shows_only_a_public_prefix_and_the_vault_prints_nothing():
    known, unknown = await opened(environ={"TOKEN": KEY}), await opened(environ={"TOKEN": "acme_" + KEY})
    declared = await opened(environ={"TOKEN": "acme_" + KEY}, prefix="acme_")
    starts = [each.placeholders["TOKEN"][:5].encode() for each in (known, unknown, declared)]
    assert (starts[0][:4], starts[1] != b"acme_", starts[2]) == (b"ghp_", True, b"acme_")
    assert KEY not in repr(vars(known._session.vault))


async def test_a_short_value_works_with_scrubbing_off():
    assert value(await opened(environ={"TOKEN": "1234"}, scrub=False)) == "1234"


async def test_a_prefix_cannot_give_the_value_away():
    with pytest.raises(SecretError, match="whole value"):
        await opened(environ={"TOKEN": KEY}, prefix=KEY)


async def test_a_swap_cannot_grow_a_message_without_bound():
    session = await opened(environ={"TOKEN": KEY})
    await session.set_policy(
        load_policy({"secrets": {"TOKEN": {"to": "a.test", "from": {"env": "LONG"}}}}), {"LONG": KEY * 400}
    )
    with pytest.raises(Refusal, match="too many times"):
        swapped(session, session.placeholders["TOKEN"].encode() * 1000)
