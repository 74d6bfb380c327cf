"""Settings and sandbox options, with where each was set."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated, Any

import platformdirs
from pydantic import AfterValidator, Field, ValidationError, create_model

from keyless.spec.errors import UsageError
from keyless_gateway import DEFAULT_POOL, LOG_BYTES
from keyless_policies import yamlfile
from keyless_policies.model import Setting
from keyless_policies.options import SandboxOptions
from keyless_policies.values import Size


def _pool(pool: IPv4Network) -> IPv4Network:
    if (
        pool.prefixlen > 24
        or pool.is_loopback
        or pool.is_multicast
        or pool.overlaps(IPv4Network("0.0.0.0/8"))
    ):
        raise ValueError("give a unicast range of at least 256 addresses, outside loopback")
    return pool


class Settings(SandboxOptions):
    state_dir: Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())] = Field(
        default_factory=lambda: platformdirs.user_state_path("keyless")
    )
    """Where logs and other state are kept."""
    base_image: str = "debian:trixie-slim"
    """The Debian image that the default and sidecar images are built on."""
    build_memory: Annotated[Size, Field(ge=0)] = 0
    """The memory limit of each build step. 0 turns it off."""
    log_size: Annotated[Size, Field(ge=0)] = LOG_BYTES
    """The size at which a run's audit log takes no new request. 0 turns it off."""
    address_pool: Annotated[IPv4Network, AfterValidator(_pool)] = DEFAULT_POOL
    """The range that names resolve into inside a sandbox."""

    def state_folder(self, name: str) -> Path:
        try:
            self.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.state_dir / name).mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            problem = f"cannot create the state folder {self.state_dir}: {error.strerror}"
            raise UsageError(f"{problem}. Set KEYLESS_STATE_DIR to a writable folder") from None
        return self.state_dir / name


BASES = ("image", "from", "dockerfile")
NAMES = tuple(field.alias or name for name, field in Settings.model_fields.items())


def _from_variables() -> dict[str, Setting]:
    if not any(name.upper().startswith("KEYLESS_") for name in os.environ):
        return {}  # and a tenth of a second is saved on the import
    from pydantic_settings import BaseSettings, EnvSettingsSource

    fields: dict[str, Any] = {f"of_{name}": (str, Field(alias=f"KEYLESS_{name.upper()}")) for name in NAMES}
    model = create_model("Variables", __base__=BaseSettings, __cls_kwargs__={"defer_build": True}, **fields)
    found = EnvSettingsSource(model, env_ignore_empty=True)()
    return {name.removeprefix("KEYLESS_").lower(): Setting(value, name) for name, value in found.items()}


@dataclass(frozen=True)
class Configuration:
    settings: Settings
    origins: Mapping[str, str]  # only of what was set


def config_file() -> Path:
    return platformdirs.user_config_path("keyless") / "config.yaml"


def configure(
    section: Mapping[str, Setting] | None = None, flags: Mapping[str, Setting] | None = None
) -> Configuration:
    """Flags win over the policy's `sandbox` section, that over variables, and those over the config file."""
    layers = [
        _from_file(config_file()),
        _from_variables(),
        section or {},
        flags or {},
    ]
    values: dict[str, object] = {}
    origins: dict[str, str] = {}
    env: dict[str, str] = {}
    for layer in layers:
        env |= _validated(layer).env
        if len(bases := [name for name in BASES if name in layer]) > 1:
            raise UsageError(
                f"{' and '.join(layer[name].origin for name in bases)} each name a base: keep one"
            )
        for name in BASES if bases else ():
            values.pop(name, None)
        values |= {name: setting.value for name, setting in layer.items()}
        origins |= {name: setting.origin for name, setting in layer.items()}
    return Configuration(Settings.model_validate({**values, "env": env}), origins)


def as_data(layer: Mapping[str, Setting]) -> dict[str, Any]:
    """With whole paths, so that it means the same in any folder."""
    return _validated(layer).model_dump(mode="json", exclude_unset=True, by_alias=True)


def _from_file(path: Path) -> dict[str, Setting]:
    if not os.path.exists(path):  # noqa: PTH110 - Path's raises in a folder that we may not enter
        return {}
    data, source = yamlfile.parse(yamlfile.read_file(path, str(path)), str(path))
    given = yamlfile.validate(Settings, data, source, path.parent).model_dump(
        exclude_unset=True, by_alias=True
    )
    return {name: Setting(value, source.origin(name)) for name, value in given.items()}


def _validated(layer: Mapping[str, Setting]) -> Settings:
    try:
        return Settings.model_validate({name: setting.value for name, setting in layer.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        origin = layer[str(problem["loc"][0])].origin
        raise UsageError(f"{origin}: {yamlfile.explain(Settings, problem)}") from None
