"""Real clients of each protocol and kind of credential."""

import base64
import json
import os
import signal
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from keyless import Sandbox
from tests.support import aws
from tests.support.api import replying, running_api
from tests.support.cli import KEYLESS, keyless, last_rows
from tests.support.models import DONE, HOSTS, Models
from tests.support.pki import CA, HOST, KEY
from tests.support.servers import free_port, server, shared_folder
from tests.support.waiting import eventually


@pytest.fixture
def python(toolbox_image):
    def run(policy, program, environ=None):
        with Sandbox(policy, image=toolbox_image, environ=environ or {"TOKEN": KEY}) as box:
            result = box.exec(["python3", "-c", program], timeout=100)
            assert result.exit_code == 0, result.stderr.decode()
            return result.stdout.decode().splitlines()

    return run


GRPC_CLIENT = f"""
import grpc, os, queue
print(token := os.environ["TOKEN"])
channel = grpc.secure_channel("{HOST}", grpc.ssl_channel_credentials(), compression=grpc.Compression.Gzip)
metadata = [("authorization", token)]
reply, call = channel.unary_unary("/test/Who").with_call(b"", metadata=metadata)
print(reply.decode().strip(), dict(call.trailing_metadata())["echo"])
outgoing = queue.Queue()
replies = channel.stream_stream("/test/Chat")(iter(outgoing.get, None), metadata=metadata)
for word in (b"one", b"two", b"x" * 3000000):
    outgoing.put(word)
    assert next(replies) == word + token.encode()
outgoing.put(None)
print(list(replies), replies.code().name)
try:
    channel.unary_unary("/test/Who")(b"", metadata=[("authorization", "someone-elses")])
except grpc.RpcError as error:
    print(error.code().name)
"""


def test_grpc_unary_and_two_way(api, python):
    def who(_, context):
        seen.append(key := dict(context.invocation_metadata())["authorization"])
        context.set_trailing_metadata([("echo", key)])
        return key.encode() + b" " * 1000

    def chat(requests, context):
        return (
            request + dict(context.invocation_metadata())["authorization"].encode() for request in requests
        )

    seen, certificate = [], CA.issue_cert(HOST)
    methods = {
        "Who": grpc.unary_unary_rpc_method_handler(who),
        "Chat": grpc.stream_stream_rpc_method_handler(chat),
    }
    service = grpc.server(
        ThreadPoolExecutor(),
        [grpc.method_handlers_generic_handler("test", methods)],
        compression=grpc.Compression.Gzip,
    )
    pair = (certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes())
    port = service.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    service.start()
    try:
        policy = api.policy(
            {"secrets": {"TOKEN": {"to": HOST}}, "upstream": {"connect_to": {HOST: f"127.0.0.1:{port}"}}}
        )
        placeholder, *lines = python(policy, GRPC_CLIENT)
    finally:
        service.stop(0)
    assert (lines, seen) == ([f"{placeholder} {placeholder}", "[] OK", "PERMISSION_DENIED"], [KEY])


def test_a_websocket_library_sends_its_token_in_a_message(api, python):
    async def echo(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept"})
        heard.append((await receive())["text"])
        await send({"type": "websocket.send", "text": heard[0]})
        await receive()

    heard, api.routes["/ws"] = [], echo
    program = f"""
import os
from websockets.sync.client import connect
with connect("wss://{HOST}/ws") as socket:
    token = os.environ["TOKEN"]
    socket.send([token[:9], token[9:]])
    print(socket.recv() == token, socket.protocol.extensions[0].name)"""
    policy = api.policy({"secrets": {"TOKEN": {"to": HOST, "in": "websocket"}}})
    assert (python(policy, program), heard) == (["True permessage-deflate"], [KEY])


BOTO = f"""
import boto3, botocore.config
def client(service, **config):
    return boto3.client(service, "us-east-1", endpoint_url="https://{HOST}", config=botocore.config.Config(**config))
data = bytes(range(256)) * 40000
plain = dict(request_checksum_calculation="when_required")
for config in ({{}}, *(dict(plain, s3=dict(payload_signing_enabled=signs)) for signs in (True, False))):
    client("s3", **config).put_object(Bucket="b", Key="a b/é+", Body=data)
    got = client("s3").get_object(Bucket="b", Key="a b/é+", ResponseContentType="text/plain")
    print(got["Body"].read() == data, got["ContentLength"])
print(client("dynamodb").list_tables()["TableNames"])
"""


def test_boto3_against_a_server_that_checks_signatures(api, python):
    async def service(scope, receive, send):
        headers, body = {name.decode(): value.decode() for name, value in scope["headers"]}, bytearray()
        while (message := await receive()).get("more_body"):
            body += message["body"]
        body = bytes(body + message["body"])
        url = f"https://{HOST}{scope['raw_path'].decode()}?{scope['query_string'].decode()}"
        if not aws.verifies(scope["method"], url, headers, body):
            return await replying(b"", 403)(scope, receive, send)
        if scope["method"] == "PUT":
            kinds.append(kind := headers["x-amz-content-sha256"])
            stored[:] = [without_chunks(body) if kind.startswith("STREAMING") else body]
        reply = {"GET": stored[0], "PUT": b"", "POST": b'{"TableNames": ["t"]}'}[scope["method"]]
        fields = {"content_length": str(len(reply)), "content_type": "text/plain", "x_amz_request_id": "1"}
        await replying(reply, **fields)(scope, receive, send)

    def without_chunks(body):
        data = b""
        while size := int((parts := body.split(b"\r\n", 1))[0], 16):
            data, body = data + parts[1][:size], parts[1][size + 2 :]
        assert parts[1].strip() == b"x-amz-checksum-crc32:" + base64.b64encode(zlib.crc32(data).to_bytes(4))
        return data

    kinds, stored, api.routes["*"] = [], [], service
    policy = api.policy({"secrets": {"AWS": {"type": "aws-sigv4", "to": HOST}}})
    assert python(policy, BOTO, aws.REAL) == ["True 10240000"] * 3 + ["['t']"]
    assert (kinds[0], len(kinds[1]), kinds[2]) == (
        "STREAMING-UNSIGNED-PAYLOAD-TRAILER",
        64,
        "UNSIGNED-PAYLOAD",
    )


SDKS = """
import anthropic, openai
with anthropic.Anthropic().messages.stream(model="m", max_tokens=9, messages=[{"role": "user", "content": "a"}]) as stream:
    print("".join(stream.text_stream))
for event in openai.OpenAI().responses.create(model="m", input=[{"type": "custom_tool_call_output"}], stream=True):
    if event.type == "response.output_item.done":
        print(event.item.content[0].text)
"""


def test_the_anthropic_and_openai_sdks_stream(tmp_path, python):
    with running_api(tmp_path, hosts=HOSTS) as api:
        api.routes["*"] = Models("")
        keys = dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY"), KEY)
        assert python(api.policy({"use": ["anthropic", "openai"]}), SDKS, keys) == [DONE, DONE]


def test_ssh_goes_through_a_tcp_rule(tmp_path):
    folder, port, key = shared_folder(tmp_path, "ssh"), free_port(), Ed25519PrivateKey.generate()
    (folder / "authorized").write_bytes(
        key.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    )
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    )
    options = f"-o ListenAddress=127.0.0.1:{port} -o StrictModes=no -o AuthorizedKeysFile=/authorized"
    policy = {
        "allow": {"host": "git.example.test:22", "protocol": "tcp"},
        "upstream": {"connect_to": {"git.example.test": f"127.0.0.1:{port}"}},
    }
    command = ["sh", "-c", f"cp authorized /; mkdir -p /run/sshd; exec /usr/sbin/sshd -De {options}"]
    with server(command, port, folder, user="0"), Sandbox(policy) as box:
        box.write_file("key", private)
        result = box.exec(
            "chmod 600 key; ssh -i key -o StrictHostKeyChecking=no root@git.example.test wc -c",
            input=bytes(3_000_000),
        )
        assert result.stdout == b"3000000\n", result.stderr
        row = eventually(lambda: [row for row in box.egress() if row["kind"] == "tcp" and row["ms"]])[0]
        assert (row["sent"] > 3_000_000, row["received"] > 0) == (True, True)


SQUID = """
http_port 127.0.0.1:{port}
auth_param basic program /usr/lib/squid/basic_fake_auth
acl known proxy_auth me
http_access allow known
http_access deny all
pid_filename none
access_log stdio:{folder}/access.log
cache_log /dev/null
cache deny all
pinger_enable off
visible_hostname proxy.test
dns_nameservers 127.0.0.1
umask 000
"""


def test_all_traffic_goes_through_squid_and_none_falls_back(api, shell, tmp_path):
    folder, port = shared_folder(tmp_path, "squid"), free_port()
    (folder / "squid.conf").write_text(SQUID.format(port=port, folder=folder))
    script = f"""curl -s -H "Authorization: $TOKEN" https://{HOST}/; curl -s http://open.example.test/open"""

    def proxy(user):
        return dict.fromkeys(
            ("https_proxy", "http_proxy"), f"http://{user}:made-up-password@127.0.0.1:{port}"
        )

    with server(["squid", "-N", "-f", str(folder / "squid.conf")], port, folder):
        assert shell(script, env=proxy("me")).stdout == "hello\nopen\n"
        eventually(lambda: (folder / "access.log").read_text().count("TCP_TUNNEL/200") == 2)
        refused = shell(script, env=proxy("stranger"))
    down = shell(script, env=proxy("me"))
    assert (
        "The proxy 127.0.0.1" in refused.stdout,
        "Cannot reach the proxy" in down.stdout,
        len(api.seen),
    ) == (True, True, 2)
    assert (
        "made-up-password"
        not in refused.stdout + refused.stderr + down.stderr + keyless("log", "--json").stdout
    )


def test_the_gateway_alone_is_a_proxy_that_needs_its_token(api, policy):
    api.add_repository("acme/private")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [KEYLESS, "gateway", "-p", policy], env={**os.environ, "TOKEN": KEY}, **pipes
    ) as gateway:
        exports = ""
        while "export TOKEN=" not in exports:
            exports += gateway.stdout.readline() or pytest.fail(gateway.stderr.read())
        script = f"""echo $TOKEN; curl -s -H "Authorization: $TOKEN" https://{HOST}/echo
            curl -s http://open.example.test/open http://other.example.test/ https://other.example.test/
            curl -so /dev/null -w '%{{http_code}}\\n' -x "http://keyless:wrong@${{http_proxy#*@}}" http://open.example.test/open
            git ls-remote https://me:$TOKEN@{HOST}/acme/private main | wc -l"""
        output = subprocess.check_output(["sh", "-c", exports + script], text=True)
        gateway.send_signal(signal.SIGTERM)
        assert "confines nothing" in gateway.communicate()[1]
    placeholder, echo, opened, *refusals, status, refs = output.splitlines()
    assert (json.loads(echo)["authorization"], opened, status, refs, KEY in exports + output) == (
        placeholder,
        "open",
        "407",
        "1",
        False,
    )
    assert [json.loads(each)["error"]["reason"] for each in refusals] == ["not_allowed"] * 2
    assert not any("proxy-authorization" in request for request in api.seen)
    assert ("proxy_token" in [row["reason"] for row in last_rows()], keyless("log", "verify").returncode) == (
        True,
        0,
    )
