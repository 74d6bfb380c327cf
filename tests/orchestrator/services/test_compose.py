"""Reading Compose files, which may be a stranger's."""

import pytest

from keyless.host.progress import Progress
from keyless.library.options import make_plan
from keyless.sandbox.companions import Companions
from keyless.spec.templates import interpolate
from keyless.workspaces.masks import Masker
from keyless_gateway import open_session
from keyless_policies.errors import KeylessError
from tests.support.pki import KEY


@pytest.fixture
def read(tmp_path):
    async def read(text, files={}, **options):  # noqa: B006
        for name, content in {"project/compose.yaml": text, **files}.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
        plan = make_plan(
            {"secrets": {"TOKEN": {"to": "a.test"}}}, {"compose": tmp_path / "project", **options}
        )
        session = await open_session(plan.policy, {"TOKEN": KEY}, host_variables={})
        read.placeholder = session.placeholders["TOKEN"]
        found = await Companions.read(plan, session, Masker([read.placeholder]), Progress())
        read.files = found._files
        return {each.name: each for each in found.services}

    return read


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "$A ${A} $$A $ 1$": "a a $A $ 1$",
        "${EMPTY:-x} ${EMPTY-x} ${NO-x} ${A:+y} ${EMPTY:+y} ${EMPTY+y}": "x  x y  y",
        "${NO:-${ALSO:-$A}} ${A:-${NO:?never asked}} }": "a a }",
    }.items(),
)
def test_variables(text, expected):
    assert interpolate(text, {"A": "a", "EMPTY": ""}) == expected


async def test_a_file_is_read_as_its_specification_says(read):
    found = await read(
        """
        version: "3.8"
        include: [more/cache.yaml]
        x-common: &common {restart: unless-stopped, environment: [A=1, B=2], security_opt: ["no-new-privileges:true"]}
        services:
          app:
            <<: *common
            extends: {file: base.yaml, service: base}
            command: run --name 'two words' $$HOME
            depends_on: [db]
            links: ["db:database"]
            deploy: {resources: {limits: {memory: 64M}}}
          db:
            image: postgres:${VERSION:-16}
            ports: ["127.0.0.1:5433:5432", {target: 53, protocol: udp}, 8000-8001]
            healthcheck: {test: [CMD, ready], interval: 1m30s, timeout: 500ms, retries: 2}
          debug: {image: debug, profiles: [tools], privileged: true}
        """,
        {
            "project/.env": "\ufeffVERSION=17\r\n",
            "project/base.yaml": "services: {base: {image: base, environment: {B: 0, C: 3}}}",
            "project/compose.override.yaml": "services: {app: {environment: {A: 9}}}",
            "project/more/cache.yaml": "services: {cache: {image: redis}}",
        },
    )
    app, db = found["app"], found["db"]
    assert [name for name in found if name != "cache"] == ["db", "app"]
    assert (app.env, app.command, app.memory) == (
        {"A": "9", "B": "2", "C": "3"},
        ["run", "--name", "two words", "$HOME"],
        2**26,
    )
    assert (db.recipe.base, db.ports, db.aliases) == ("postgres:17", {5432, 8000, 8001}, ["db", "database"])
    assert (db.check.argv, db.check.patience, found["cache"].recipe.base) == (["ready"], 180, "redis")


async def test_variables_cannot_multiply_without_bound(read):
    lines = "".join(f"A{n + 1}={f'${{A{n}}}' * 10}\n" for n in range(12))
    with pytest.raises(KeylessError, match="comes to over"):
        await read("services: {}", {"project/.env": f"A0=xxxxxxxxxx\n{lines}"})


async def test_a_service_sees_a_shared_file_as_the_sandbox_does(read, tmp_path):
    text = "services: {a: {image: a, secrets: [s], configs: [c]}}\nsecrets: {s: {file: pw.txt}}\nconfigs: {c: {file: c.yml}}"
    files = {"project/pw.txt": "Zq8Xw3Vt6Rs9Pm2Lk5Jh", "project/c.yml": "partition_key: id"}
    assert (await read(text, files))["a"].files == {
        "/run/secrets/s": b"masked-by-keyless-1",
        "/c": b"partition_key: id",
    }
    assert (await read(text, files, copy=tmp_path / "project"))["a"].files[
        "/run/secrets/s"
    ] == b"Zq8Xw3Vt6Rs9Pm2Lk5Jh"


async def test_services_can_be_picked_and_added(read):
    text = "services: {app: {privileged: true}, api: {image: a, depends_on: [db]}, db: {image: b}}"
    found = await read(text, service=["api", "cache=redis:7,A=1,2,B=3"])
    assert (sorted(found), found["cache"].env) == (["api", "cache", "db"], {"A": "1,2", "B": "3"})


async def test_a_service_gets_no_value_of_the_hosts(read, monkeypatch, tmp_path):
    monkeypatch.setenv("HOSTS_OWN", "private")
    other = "sk-proj-Mq7Lw2Xe9Rt4Yu1Io6Pa3Sd8Fg5Hj0Kz"
    variables = f"[HOSTS_OWN, 'A=${{HOSTS_OWN}}', 'B=${{OTHER_KEY}}', 'C=${{TOKEN}}', D={KEY}]"
    found = await read(
        f"services: {{a: {{image: a, env_file: settings, environment: {variables}}}}}",
        {"project/.env": f"OTHER_KEY={other}", "project/settings": f"E={other}\nF=plain"},
    )
    masked, placeholder = "masked-by-keyless-1", read.placeholder
    assert found["a"].env == {
        "A": "",
        "B": masked,
        "C": placeholder,
        "D": placeholder,
        "E": masked,
        "F": "plain",
    }
    names = (".env", "settings", ".git/config")
    assert [read.files.stays_out_of_builds(tmp_path / "project" / name) for name in names] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("keys", "words"),
    {
        "privileged: true": "`privileged` is refused",
        "network_mode: host, pid: host": "`network_mode` is refused.*`pid` is refused",
        "devices: [/dev/kvm]": "`devices` is refused",
        "security_opt: ['seccomp:unconfined']": "`security_opt` is refused",
        "cap_add: [NET_ADMIN]": "NET_ADMIN is unknown, or would let",
        "deploy: {replicas: 2}": "can only be 1",
        "volumes: ['./data:/data']": "host mount ./data is refused",
        "volumes: ['/var/run/docker.sock:/s:ro']": "outside the project",
        "volumes: ['../outside:/s:ro']": "outside the project",
        "volumes: ['./link:/s:ro']": "outside the project",
        "volumes: ['./hidden/file:/s:ro']": "is hidden",
        "volumes: ['./.git:/s:ro']": "is hidden",
        "volumes: ['bound:/s']": "`driver_opts`",
        "volumes: ['a:/.keyless']": "no place to mount",
        "env_file: ../outside": "outside the project",
        "secrets: [outside]": "outside the project",
        "build: ..": "outside the project",
        "extends: {file: ../outside, service: a}": "outside the project",
        "extends: a": "goes in a circle",
        "depends_on: [a]": "goes in a circle",
        "networks: {n: {ipv4_address: 10.0.0.2}}": "cannot work",
        "command: '${NO:?give it}'": r"NO is not set \(give it\)",
        "healthcheck: {retries: -1}": "retries: it must be",
        f"env_file: {'a' * 300}": "too long",
        "imagee: a": r"compose.yaml:3: a: unknown key imagee: did you mean image\?",
    }.items(),
)
async def test_what_would_undo_a_promise_or_cannot_work_is_refused_by_name(
    keys, words, read, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # which a service of the user's own may use, and the file's may not
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "link").symlink_to("../outside")
    text = "volumes: {bound: {driver_opts: {o: bind}}}\nsecrets: {outside: {file: ../outside}}\n"
    text += f"services: {{a: {{image: a, {keys}}}}}"
    with pytest.raises(KeylessError, match=words):
        await read(
            text,
            {"outside": "A=1", "project/hidden/file": "", "project/.git/config": ""},
            hide="hidden/",
            service="mine=b",
        )
