"""The provider contract, as tests."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import pytest

from keyless import KeylessError, SandboxConflict, SandboxLost
from keyless.library.handles import SandboxHandle
from keyless.library.provider import Provider

type NewId = Callable[..., str]


class ProviderConformance:
    """Subclass it under a name that starts with Test, and give it a `provider` fixture."""

    scratch = "/tmp"  # a writable folder that does not outlast a sandbox

    @pytest.fixture
    def new_id(self, provider: Provider) -> Iterator[NewId]:
        made, unique = [], uuid4().hex

        def new_id(text: str = "") -> str:
            made.append(text + unique)
            return made[-1]

        yield new_id
        for each in made:
            provider.destroy(each)

    @pytest.fixture
    def box(self, provider: Provider, new_id: NewId) -> SandboxHandle:
        return provider.acquire(new_id(), None)

    def test_preflight_finds_nothing_wrong(self, provider: Provider) -> None:
        assert provider.preflight() == []

    def test_commands_give_bytes_and_codes(self, box: SandboxHandle) -> None:
        result = box.exec(["echo", "a  b", "$HOME;"])
        assert (result.exit_code, result.stdout, result.stderr) == (0, b"a  b $HOME;\n", b"")
        assert (result.outcome, result.truncated) == ("exited", False)
        assert [box.exec([name]).exit_code for name in ("false", "nonesuch")] == [1, 127]
        assert b"missing" in box.exec(["cat", "missing"]).stderr

    def test_input_folder_and_variables_reach_the_command(self, box: SandboxHandle) -> None:
        data = bytes(range(256)) * 8192
        assert box.exec(["cat"], input=data).stdout == data
        assert box.exec(["cat"]).stdout == b""
        assert [box.exec(["pwd"], cwd=cwd).stdout for cwd in (None, "/tmp")] == [b"/workspace\n", b"/tmp\n"]
        assert box.exec(["printenv", "A"], env={"A": "b c"}).stdout == b"b c\n"
        assert box.exec(["printenv", "A"]).exit_code == 1

    def test_output_is_capped_or_streamed(self, box: SandboxHandle) -> None:
        result = box.exec(["cat"], input=b"0123456789", max_output=4)
        assert (result.stdout, result.truncated, result.exit_code) == (b"0123", True, 0)
        with box.stream(["echo", "hello"]) as stream:
            assert b"".join(output.data for output in stream) == b"hello\n"
        assert stream.exit_code == 0

    def test_the_sandbox_survives_a_time_out(self, box: SandboxHandle) -> None:
        result = box.exec(["sleep", "600"], timeout=0.3)
        assert (result.outcome, result.exit_code, box.exec(["true"]).exit_code) == ("timeout", 124, 0)

    def test_files_keep_their_bytes_and_names(self, box: SandboxHandle) -> None:
        names = ["-rf", ".hidden", "a b\n*", "é"]
        for name in names:
            box.write_file(f"made/{name}", b"\0\xff" + name.encode())
            assert box.read_file(f"/workspace/made/{name}") == b"\0\xff" + name.encode()
        assert (box.list_dir("."), box.list_dir("made")) == (["made"], names)
        assert box.exec(["cat", "made/-rf"]).stdout == b"\0\xff-rf"

    def test_file_errors_are_ours_and_pythons(self, box: SandboxHandle) -> None:
        box.write_file("folder/file", b"12345")
        for kind, attempt in (
            (FileNotFoundError, lambda: box.read_file("missing")),
            (FileNotFoundError, lambda: box.list_dir("missing")),
            (IsADirectoryError, lambda: box.read_file("folder")),
            (IsADirectoryError, lambda: box.write_file("folder", b"")),
            (NotADirectoryError, lambda: box.list_dir("folder/file")),
            (OSError, lambda: box.read_file("folder/file", limit=4)),
        ):
            with pytest.raises(kind) as caught:
                attempt()
            assert isinstance(caught.value, KeylessError)

    def test_folders_are_copied_in_and_out(self, box: SandboxHandle, tmp_path: Path) -> None:
        (tmp_path / "project" / "src").mkdir(parents=True)
        (tmp_path / "project" / "src" / "a").write_bytes(b"a")
        box.copy_in(tmp_path / "project", ".")
        box.write_file("project/b", b"b")
        assert box.copy_out("project", tmp_path / "back") == []
        assert [(tmp_path / "back" / name).read_bytes() for name in ("src/a", "b")] == [b"a", b"b"]

    def test_concurrent_calls_acquire_one_sandbox(self, provider: Provider, new_id: NewId) -> None:
        with ThreadPoolExecutor(6) as pool:
            boxes = list(pool.map(provider.acquire, [new_id()] * 6, [None] * 6))
        boxes[0].write_file(f"{self.scratch}/mark", b"one")
        assert {box.read_file(f"{self.scratch}/mark") for box in boxes} == {b"one"}

    def test_release_keeps_only_the_workspace(self, provider: Provider, new_id: NewId) -> None:
        old = provider.acquire(name := new_id(), None)
        old.write_file("kept", b"1")
        old.write_file(f"{self.scratch}/dropped", b"2")
        provider.release(name)
        provider.release(name)
        new = provider.acquire(name, None)
        assert new.read_file("kept") == b"1"
        with pytest.raises(FileNotFoundError):
            new.read_file(f"{self.scratch}/dropped")
        with pytest.raises(SandboxLost):
            old.exec(["true"])

    def test_destroy_drops_the_workspace(self, provider: Provider, new_id: NewId) -> None:
        provider.destroy(name := new_id())
        (old := provider.acquire(name, None)).write_file("gone", b"1")
        provider.destroy(name)
        with pytest.raises(SandboxLost):
            old.read_file("gone")
        assert provider.acquire(name, None).list_dir(".") == []

    def test_another_policy_for_a_live_id_is_refused(self, provider: Provider, new_id: NewId) -> None:
        wide, narrow = {"allow": ["a.example.test"]}, {"mode": "none"}
        box = provider.acquire(name := new_id(), wide)
        provider.acquire(name, {"allow": "A.example.test"})
        with pytest.raises(SandboxConflict):
            provider.acquire(name, narrow)
        box.set_policy(narrow)
        assert provider.acquire(name, narrow).egress() == []

    def test_any_text_is_an_id_of_its_own(self, provider: Provider, new_id: NewId) -> None:
        for text in ("a/../b", "A/../B", "-\0\n$(x) é\udcff", "x" * 5000):
            box = provider.acquire(new_id(text), None)
            assert box.list_dir(".") == []
            box.write_file("mark", b"")
