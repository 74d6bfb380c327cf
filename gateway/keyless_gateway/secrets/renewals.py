"""Runs a secret's command again when its `ttl` has passed. One attempt serves all that wait for it."""

from dataclasses import dataclass, field

import trio

from keyless_gateway.errors import SecretError, fault
from keyless_gateway.secrets.vault import Vault


@dataclass
class _Attempt:
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    done: trio.Event = field(default_factory=trio.Event)
    problem: str | None = None


class Renewals:
    """An attempt is a task of its own, so that it outlasts a request that gives up."""

    def __init__(self, vault: Vault, nursery: trio.Nursery) -> None:
        self._vault = vault
        self._nursery = nursery
        self._attempts: dict[tuple[str, int], _Attempt] = {}  # by the secret's name and edition

    async def renew(self, name: str) -> None:
        """Raises SecretError. It also returns if the secret gets another source meanwhile."""
        key = (name, self._vault.snapshot.editions[name])
        if not (attempt := self._attempts.get(key)):
            attempt = self._attempts[key] = _Attempt()
            self._nursery.start_soon(self._run, key, attempt)
        await attempt.done.wait()
        if attempt.problem and self._is_current(key):
            raise SecretError(attempt.problem)

    def give_up_outdated(self) -> None:
        for key, attempt in self._attempts.items():
            if not self._is_current(key):
                attempt.scope.cancel()

    def _is_current(self, key: tuple[str, int]) -> bool:
        return self._vault.snapshot.editions[key[0]] == key[1]

    async def _run(self, key: tuple[str, int], attempt: _Attempt) -> None:
        try:
            with attempt.scope:
                await self._vault.renew(key[0])
        except Exception as error:
            attempt.problem = str(error) if isinstance(error, SecretError) else fault(error).message
        finally:
            del self._attempts[key]
            attempt.done.set()
