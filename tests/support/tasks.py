"""Tasks in Harbor's format."""

REWARD = "/logs/verifier/reward.txt"


def write_task(folder, toml="", solve="true", test=f"echo 1 >{REWARD}", dockerfile="", base=None, more=None):
    """A file whose text in `more` is None is left out."""
    start = f"FROM {base}" if base else "ARG KEYLESS_BASE\nFROM $KEYLESS_BASE"
    files = {
        "task.toml": toml,
        "instruction.md": "Do it.",
        "environment/Dockerfile": f"{start}\nWORKDIR /app\n{dockerfile}",
        "solution/solve.sh": solve,
        "tests/test.sh": test,
        **(more or {}),
    }
    for name, text in files.items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    return folder


def passes_if(condition):
    return f"#!/bin/bash\nif {{ {condition}; }} >&2; then echo 1; else echo 0; fi >{REWARD}\n"


def write_features(folder, image):
    """A task for each feature of the format. The oracle passes each."""
    serving = f"""
        services:
          main:
            environment: [FROM_COMPOSE=yes]
            depends_on: {{web: {{condition: service_healthy}}}}
            volumes: ["both:/both"]
          web:
            image: {image}
            user: root
            working_dir: /both
            command: [sh, -c, "echo served >page; exec python3 -m http.server 8000 2>/tmp/requests"]
            healthcheck: {{test: "curl -f localhost:8000/page", interval: 1s}}
            volumes: ["both:/both"]
        volumes: {{both: {{}}}}
    """
    hook = '[[verifier.collect]]\nservice = "web"\ncommand = "grep -c asked /tmp/requests >/tmp/count"\n'
    prebuilt, tasks = f'[environment]\ndocker_image = "{image}"\nworkdir = "/tmp"\n', {}
    tasks["uploaded"] = {
        "toml": prebuilt,
        "test": passes_if("[ -s input.txt ]"),
        "more": {
            "environment/Dockerfile": None,
            "environment/input.txt": "given",
            "environment/docker-compose.yml": "data",
        },
    }
    tasks["entrypoint"] = {
        "dockerfile": 'ENTRYPOINT ["sh", "-c", "echo $SET >/app/ready; exec \\"$@\\"", "-"]',
        "toml": '[environment]\nenv = {SET = "up"}',
        "test": passes_if("grep up ready"),
    }
    tasks["compose"] = {
        "solve": "curl web:8000/page >got",
        "test": passes_if("grep served got && [ $FROM_COMPOSE = yes ] && [ -s /both/page ]"),
        "more": {"environment/docker-compose.yaml": serving},
    }
    tasks["apart"] = {
        "toml": f'artifacts = ["/app/out", {{source = "/tmp/count", service = "web"}}]\n'
        f'[verifier]\nenvironment_mode = "separate"\n{hook}',
        "solve": "mkdir out; curl web:8000/asked; touch out/kept stray /logs/artifacts/note",
        "test": passes_if("ls /app/out/kept /logs/artifacts/note && ! ls /app/stray && grep 1 /tmp/count"),
        "more": {
            "environment/docker-compose.yaml": serving,
            "tests/Dockerfile": f"FROM {image}\nCOPY test.sh /tests/\nRUN chmod +x /tests/*",
        },
    }
    tasks["afresh"] = {
        "toml": '[verifier]\nenvironment_mode = "separate"',
        "solve": "touch stray",
        "test": passes_if("! ls stray"),
    }
    tasks["ignoring"] = {
        "toml": '[verifier]\nenv = {MORE = "/opt/bin:${PATH}"}',
        "test": passes_if("""[ "$(ls -A /tests/a)" = kept.log ] && [ $MORE = '/opt/bin:${PATH}' ]"""),
        "more": {
            "tests/.harborignore": "*.log",
            "tests/a/.harborignore": "!kept.log",
            "tests/a/kept.log": "",
            "tests/a/gone.log": "",
        },
    }
    tasks["steps"] = {
        "toml": '[[steps]]\nname = "one"\n[[steps]]\nname = "two"',
        "solve": "echo >>count",
        "test": passes_if("[ -s count ]"),
        "more": {"steps/one/instruction.md": "One.", "steps/two/instruction.md": "Two."},
    }
    tasks["serving"] = {
        "solve": "python3 -m http.server 8000 >/logs/verifier/server.log 2>log </dev/null & "
        "until curl localhost:8000; do sleep .1; done",
        "test": f"echo 0 >{REWARD}; curl -f localhost:8000/?late >&2 && grep late log >&2 "
        f"&& echo 1 >/tmp/one && mv /tmp/one {REWARD}",
    }
    for name, files in tasks.items():
        write_task(folder / name, base=image, **{**files, "solve": "#!/bin/bash\n" + files.get("solve", "")})
    return list(tasks)
