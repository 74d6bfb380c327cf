import pytest

from keyless.workspaces.masks import Masker, is_credential_file

RANDOM = "Zq81xT4mVb72LkPw0sYd"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", "DB_PASSWORD=<hunter2>"),
        (".env", "export apiKey='<two words>' # why"),
        (".env", '\ufeffSECRET = "<a\\"b>"\r\nPORT=3000\r\n'),
        (".env", "DATABASE_URL=postgres://me:<p@ss>@db:5432/app"),
        (".env", f"SLACK=https://hooks.example.test/services/<{RANDOM}>"),
        (".env", f"ODD=<{RANDOM}>"),
        (".env", f"# OLD_TOKEN=<{RANDOM}>"),
        (
            ".env",
            "DEBUG=true\nAUTH=none\nTOKEN=${OTHER}\nKEY_FILE=./a.pem\nMODEL=claude-sonnet-4-5-20250929\nTOKEN=\n",
        ),
        (".env", f"NEXT_PUBLIC_KEY={RANDOM}\nURL=http://localhost:3000/a"),
        (".env", 'CONN="Server=db;User Id=sa;Password=<a-b>;"'),
        (".env", "JDBC=jdbc:postgresql://db/x?user=a&password=<hunter>&ssl=1"),
        (".env", "export A=1 DB_PASSWORD=<hunter>"),
        (".env", "DB_PASSWORD_PROD=<hunter>"),
        (".env", "TOKEN_URL=https://a.test/b\nTOKEN_EXPIRES_IN=15m\nKEY_PREFIX=app\nSECRET_NAME=db"),
        (".npmrc", "//npm.example.test/:_authToken=<abc>\nsave-exact=true"),
        (".netrc", "machine a login b password <c>"),
        (".pgpass", "db:5432:app:me:<c>"),
        ("id_rsa", "-----BEGIN OPENSSH PRIVATE KEY-----<\nabc\ndef\n>-----END OPENSSH PRIVATE KEY-----\n"),
        ("a.pem", f"-----BEGIN CERTIFICATE-----\n{RANDOM}\n-----END CERTIFICATE-----\n"),
        ("credentials", "[default]\naws_secret_access_key = <abc>\nregion = eu-west-1"),
        ("service-account.json", '{"type": "service_account", "private_key": "<a\\nb>"}'),
        ("kubeconfig", "users:\n- user:\n    token: <abc>\n"),
        ("master.key", "<0f3a9c51d7e2468b9a0c7e51d3f2b684>"),
    ],
)
def test_what_is_marked_is_masked_and_the_rest_stays(name, text):
    start, _, rest = text.partition("<")
    secret, _, end = rest.partition(">")
    masked, labels = Masker([]).mask(name, (start + secret + end).encode(), b"")
    assert masked.decode() == start + "masked-by-keyless-1" * bool(secret) + end
    assert (is_credential_file(name), bool(labels)) == (True, bool(secret))


def test_only_what_is_not_committed_is_masked():
    masked, labels = Masker([]).mask(".env", b"A_KEY=fixture\nB_KEY=mine", b"A_KEY=fixture\n")
    assert (masked, labels) == (b"A_KEY=fixture\nB_KEY=masked-by-keyless-1", ["B_KEY"])


@pytest.mark.parametrize(
    "name", ["env.py", ".env.ts", "src/credentials.go", "node_modules/a/.npmrc", "package.json"]
)
def test_code_and_packages_are_no_credential_files(name):
    assert not is_credential_file(name)
