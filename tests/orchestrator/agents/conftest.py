import os

import pytest

from tests.support.api import running_api
from tests.support.models import HOSTS, Models

# It gathers all that the agent's own processes and files hold.
COMMAND = "echo written >made; cat /proc/*/environ /proc/*/cmdline >seen; tar cf home.tar -C /home/sandbox ."


@pytest.fixture
def models():
    return Models(COMMAND)


@pytest.fixture
def api(tmp_path, models):
    with running_api(tmp_path, hosts=HOSTS) as api:
        api.routes["*"] = models
        yield api


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    os.chown(folder, os.getuid() or 4321, -1)
    return folder
