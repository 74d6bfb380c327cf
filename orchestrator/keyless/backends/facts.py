"""What is slow to find out about an image, and never changes."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from keyless.backends import names
from keyless.host.files import write_whole
from keyless.spec.errors import DiskError
from keyless.spec.settings import Settings


async def remembered(
    settings: Settings, image: str, question: str, find_out: Callable[[], Awaitable[bytes]]
) -> bytes:
    """`image` is an id, or a name that stands for exact content."""
    path = settings.state_folder("image-facts") / names.digest([image, question])
    with suppress(OSError):
        return path.read_bytes()
    answer = await find_out()
    with suppress(DiskError):
        write_whole(path, answer)
    return answer
