import pytest

from keyless import ExecResult
from keyless.testing import FakeProvider, ProviderConformance


class TestFakeProvider(ProviderConformance):
    @pytest.fixture
    def provider(self):
        return FakeProvider()


def test_programs_can_be_added_and_commands_are_recorded():
    provider = FakeProvider()
    provider.programs["pytest"] = lambda args, stdin: ExecResult(137, args[0].encode(), b"", "oom")
    box = provider.acquire("a", {"secrets": {"UNSET": {"to": "a.test"}}})
    assert box.exec("pytest '-k x'") == ExecResult(137, b"-k x", b"", "oom")
    assert provider.commands == [("a", ["pytest", "-k x"])]
    assert len(box.exec(["printenv", "UNSET"]).stdout) == 33


def test_the_suite_fails_a_provider_that_forgets_workspaces():
    provider = FakeProvider()
    provider.release = lambda id, release=provider.release: (release(id), provider._workspaces.clear())
    with pytest.raises(FileNotFoundError):
        ProviderConformance().test_release_keeps_only_the_workspace(provider, lambda: "a")
