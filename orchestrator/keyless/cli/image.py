"""`keyless image`."""

from contextlib import closing

from keyless.cli.console import Command, group
from keyless.settings import configure

app = group("Manage the images that sandboxes run.")


@app.command(cls=Command)
def build() -> None:
    """Build the default and sidecar images, if they are missing. `run` does this by itself."""
    import trio

    from keyless.engines.engine import Engine
    from keyless.images.builder import Builder
    from keyless.images.progress import Progress

    async def build_both() -> None:
        with closing(await Engine.connect()) as engine:
            builder = Builder(engine, configure().settings, Progress())
            await builder.sidecar_image()
            print(await builder.sandbox_image())

    trio.run(build_both)
