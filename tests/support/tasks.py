def write_task(folder, toml="", solve="true", test="echo 1 >/logs/verifier/reward.txt", dockerfile=""):
    files = {
        "task.toml": toml,
        "instruction.md": "Do it.",
        "environment/Dockerfile": f"ARG KEYLESS_BASE\nFROM $KEYLESS_BASE\nWORKDIR /app\n{dockerfile}",
        "solution/solve.sh": solve,
        "tests/test.sh": test,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
