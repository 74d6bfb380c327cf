"""LangChain's own suite for a sandbox backend."""

import asyncio
import inspect
from importlib.metadata import version

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from keyless import Sandbox
from keyless.adapters.deepagents import KeylessBackend

pytestmark = pytest.mark.xdist_group("deepagents")
# deepagents' own base class now overwrites on write, and globs only files, by absolute path.
BEFORE_0_7 = {
    "test_write_existing_file_fails",
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_with_directories",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_question_mark",
}


class TestKeylessBackend(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, tmp_path_factory):
        with Sandbox(state_dir=tmp_path_factory.mktemp("state")) as box:
            yield KeylessBackend(box)

    @pytest.fixture(autouse=True)
    def adapted(self, request):
        if request.node.originalname in BEFORE_0_7 and not version("deepagents").startswith("0.6"):
            request.applymarker(pytest.mark.xfail(strict=True, reason="deepagents 0.7 changed this contract"))
        if inspect.iscoroutinefunction(request.function):  # these need asyncio, and ours run under trio
            test = getattr(self, request.node.originalname)
            request.node.obj = lambda **fixtures: asyncio.run(test(**fixtures))
            request.node.own_markers = [mark for mark in request.node.own_markers if mark.name != "trio"]
            request.node.keywords._markers.pop("trio", None)
