"""What counts against an agent, what is tried again, and what a report says."""

import json

import pytest

from keyless.trials.report import pass_at
from tests.support.api import replying
from tests.support.cli import json_lines, keyless
from tests.support.pki import HOST
from tests.support.tasks import REWARD, passes_if, write_features, write_task

CALL = f"""curl --http1.1 https://{HOST}/v1/messages --json '{{"model": "claude-sonnet-4-5"}}'"""


def test_each_feature_of_the_format_gives_harbors_reward(trial, tmp_path, toolbox_image):
    names = write_features(tmp_path / "tasks", toolbox_image)
    assert {name: each["rewards"] for name, each in trial().items()} == {
        name: {"reward": 1} for name in names
    }


def test_a_model_with_no_credit_is_an_error_and_is_tried_again(trial, api, out):
    async def route(scope, receive, send):
        usage = json.dumps({"usage": {"input_tokens": 1000, "output_tokens": 0}}).encode()
        await (replying(usage) if len(api.seen) > 2 else replying(b"credit balance is too low", 400))(
            scope, receive, send
        )

    api.routes["*"], policy = route, api.policy({"allow": [{"host": HOST, "api": "anthropic"}]})
    files = {"solve": f"{CALL} >said", "test": f"grep -c usage said >{REWARD}"}
    result = trial("-p", policy, **files, code=3)
    assert (result["status"], result["cause"], result["rewards"]) == ("error", "model", None)
    result = trial("-p", policy, "--retries", "3", **files)
    assert [result[key] for key in ("tries", "model", "tokens", "cost_usd")] == [
        2,
        "claude-sonnet-4-5",
        {"input": 1000, "output": 0},
        0.003,
    ]
    assert len(list(out.glob(".errors/task/*/audit.jsonl"))) == 2


def test_a_verifier_whose_download_is_refused_says_nothing_of_the_agent(trial):
    result = trial(test=f"curl -f https://a.example.test; echo 0 >{REWARD}", code=3)
    assert (result["status"], result["cause"], "a.example.test" in result["error"]) == (
        "error",
        "network",
        True,
    )


def test_an_images_own_folders_stay_and_an_unfinished_step_counts_for_nothing(trial, tmp_path):
    dockerfile = "WORKDIR /task\nRUN mkdir /tests && touch /tests/data"
    write_task(
        tmp_path / "tasks/own",
        solve="touch made",
        test=passes_if("ls made /tests/data"),
        dockerfile=dockerfile,
    )
    more = {"steps/a/instruction.md": "", "steps/b/instruction.md": "", "steps/b/tests/test.sh": "sleep 99"}
    write_task(
        tmp_path / "tasks/slow",
        '[[steps]]\nname = "a"\n[[steps]]\nname = "b"\nverifier = {timeout_sec = 0.2}',
        more=more,
    )
    assert {name: each["rewards"]["reward"] for name, each in trial(code=1).items()} == {
        "own": 1,
        "slow": 0.5,
    }


@pytest.mark.parametrize("flags", [[], ["--hardened"]])
def test_a_separate_verifier_owns_its_artifacts(trial, flags):
    toml = 'artifacts = ["/app/out", "/tmp/a/b"]\n[verifier]\nenvironment_mode = "separate"'
    files = {
        "solve": "mkdir -p out /tmp/a; touch out/made /tmp/a/b",
        "test": passes_if("ls out/made /tmp/a/b && mkdir out/build"),
    }
    assert (
        trial(*flags, toml=toml, dockerfile="RUN chown daemon /app\nUSER daemon", **files)["status"] == "pass"
    )


def test_an_entry_point_that_fails_is_never_the_agents_failure(trial):
    result = trial(dockerfile='ENTRYPOINT ["sh", "-c", "echo $*; sleep .2; exit 2"]', code=3)
    assert (result["status"], "exited with 2" in result["error"]) == ("error", True)


def test_a_folder_takes_no_result_that_was_run_another_way(trial, tmp_path, out):
    words = ["trial", tmp_path / "tasks", "--out", out]
    trial("--timeout-multiplier", "50", toml="[agent]\ntimeout_sec = 0.1", solve="sleep .3")
    write_task(tmp_path / "tasks" / "other")
    for flags in (["--env", "ANTHROPIC_MODEL=a"], ["--memory", "1g"], ["--budget", "1"]):
        assert (
            f"another {flags[0]}:"
            in keyless(*words, "--timeout-multiplier", "50", "--task", "OTH*", *flags, code=2).stderr
        )
    assert "another --timeout-multiplier" in keyless(*words, code=2).stderr


def test_a_folder_of_format_1_resumes_and_reports(trial, tmp_path, out):
    result = trial(solve="true")
    old = {
        key: value
        for key, value in result.items()
        if key not in ("model", "tokens", "cost_usd", "tries", "choices")
    }
    (out / "task/1/result.json").write_text(json.dumps({**old, "seconds": 77}))
    assert (trial()["task"]["seconds"], json_lines("trial", "report", out, "--json")[0]["pass"]) == (77, 1)


def test_a_report_has_pass_at_k_and_its_uncertainty(tmp_path):
    for folder, statuses in {
        "a": ["pass fail", "fail tampered", "error"],
        "b": ["pass pass", "pass timeout error"],
    }.items():
        for task, attempts in enumerate(statuses):
            for attempt, status in enumerate(attempts.split(), 1):
                (place := tmp_path / folder / f"t{task}" / str(attempt)).mkdir(parents=True)
                result = {"task": f"t{task}", "attempt": attempt, "agent": "x", "status": status}
                (place / "result.json").write_text(
                    json.dumps({**result, "tokens": {"input": 5, "output": 1}, "cost_usd": 0.5})
                )
    (planted := tmp_path / "a/t0/1/artifacts/9").mkdir(parents=True)
    (planted / "result.json").write_text(json.dumps({**result, "status": "pass"}))
    first, second = json_lines("trial", "report", tmp_path / "a", tmp_path / "b", "--json")
    assert first["pass_at"]["2"] == pytest.approx(
        {"mean": 0.5, "low": 0.0945, "high": 0.9055}, abs=1e-4
    )  # Wilson's, for 1 of 2
    assert (first["pass_at"]["1"]["mean"], first["unscored_tasks"], first["cost_usd"]) == (0.25, 1, 2.5)
    assert (second["difference"]["mean"], second["difference"]["low"] < 0, pass_at(2, 4, 1)) == (
        0.5,
        True,
        0.5,
    )
    assert "+50.0%" in keyless("trial", "report", tmp_path / "a", tmp_path / "b").stdout
