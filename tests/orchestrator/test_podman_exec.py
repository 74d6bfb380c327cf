import subprocess

from keyless.sandbox.podman_exec import Wrapper


def test_the_mark_is_found_and_taken_out_at_every_split():
    for split in range(1, 22):
        wrapper = Wrapper(has_stdin=True)
        command = ["sh", "-c", wrapper.script, "-", "sh", "-c", r"printf 'a\0b\0' >&2"]
        said = subprocess.run(command, input=b"unread", capture_output=True).stderr
        kept = b"".join(map(wrapper.without_mark, (said[:split], said[split:], b"")))
        assert (kept, wrapper.has_ended) == (b"a\0b\0", True)
