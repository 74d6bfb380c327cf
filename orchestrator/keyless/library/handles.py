"""The blocking and the async face of a sandbox that is running."""

from collections.abc import Awaitable, Callable, Coroutine
from functools import partial, wraps
from typing import Any, Concatenate, Self

from keyless.library import portal
from keyless.library.operations import Operations, Output, Outputs
from keyless.sandbox.calls import SandboxCalls
from keyless.spec.command import Outcome


class _Handle:
    def __init__(self, sandbox: SandboxCalls | None = None) -> None:
        self._operations = Operations(sandbox)


def _blocking[**P, T](
    operation: Callable[Concatenate[Operations, P], Awaitable[T]],
) -> Callable[Concatenate[_Handle, P], T]:
    @wraps(operation)
    def method(self: _Handle, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return portal.call(partial(operation, self._operations, *args, **kwargs))

    return method


def _async[**P, T](
    operation: Callable[Concatenate[Operations, P], Awaitable[T]],
) -> Callable[Concatenate[_Handle, P], Coroutine[Any, Any, T]]:
    @wraps(operation)
    async def method(self: _Handle, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await portal.call_async(partial(operation, self._operations, *args, **kwargs))

    return method


def _streaming[**P, S](
    operation: Callable[Concatenate[Operations, P], Outputs], kind: Callable[[Outputs], S]
) -> Callable[Concatenate[_Handle, P], S]:
    @wraps(operation)
    def method(self: _Handle, /, *args: P.args, **kwargs: P.kwargs) -> S:
        return kind(operation(self._operations, *args, **kwargs))

    return method


class _Stream:
    """`exit_code` and `outcome` are None until the output has been read to its end."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs

    @property
    def exit_code(self) -> int | None:
        return self._outputs.ending.code if self._outputs.ending else None

    @property
    def outcome(self) -> Outcome | None:
        return self._outputs.ending.outcome if self._outputs.ending else None


class Stream(_Stream):
    def __enter__(self) -> Self:
        portal.call(self._outputs.start)
        return self

    def __exit__(self, *_: object) -> None:
        portal.call(self._outputs.close)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Output:
        if output := portal.call(self._outputs.next):
            return output
        raise StopIteration


class AsyncStream(_Stream):
    async def __aenter__(self) -> Self:
        await portal.call_async(self._outputs.start)
        return self

    async def __aexit__(self, *_: object) -> None:
        await portal.call_async(self._outputs.close)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        if output := await portal.call_async(self._outputs.next):
            return output
        raise StopAsyncIteration


class SandboxHandle(_Handle):
    """A running sandbox. Any number of threads may use it at once."""

    exec = _blocking(Operations.exec)
    stream = _streaming(Operations.stream, Stream)
    read_file = _blocking(Operations.read_file)
    write_file = _blocking(Operations.write_file)
    list_dir = _blocking(Operations.list_dir)
    copy_in = _blocking(Operations.copy_in)
    copy_out = _blocking(Operations.copy_out)
    set_policy = _blocking(Operations.set_policy)
    publish = _blocking(Operations.publish)
    agent_command = _blocking(Operations.agent_command)
    egress = _blocking(Operations.egress)

    def as_async(self) -> "AsyncSandboxHandle":
        return AsyncSandboxHandle(self._operations.sandbox)


class AsyncSandboxHandle(_Handle):
    """A running sandbox, for trio or asyncio. Cancelling a call ends its command."""

    exec = _async(Operations.exec)
    stream = _streaming(Operations.stream, AsyncStream)
    read_file = _async(Operations.read_file)
    write_file = _async(Operations.write_file)
    list_dir = _async(Operations.list_dir)
    copy_in = _async(Operations.copy_in)
    copy_out = _async(Operations.copy_out)
    set_policy = _async(Operations.set_policy)
    publish = _async(Operations.publish)
    agent_command = _async(Operations.agent_command)
    egress = _async(Operations.egress)
