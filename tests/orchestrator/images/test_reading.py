"""Dockerfiles, as far as they can be judged without an engine."""

import pytest
import trio

from keyless import BuildError
from keyless.images import base
from keyless.images.dockerfiles import stages
from keyless.images.dockerfiles.syntax import expand, instructions_in
from keyless.spec.recipe import Recipe
from tests.support.cli import keyless
from tests.support.tasks import write_task


@pytest.mark.parametrize(
    ("word", "meaning"),
    [
        ("$A/${A}x/$Ax/$", "a.b.c/a.b.cx//$"),
        (r"""'$A'"$A \$A \n"\$A\ """, r"$Aa.b.c $A \n$A "),
        ("${EMPTY:-1}${EMPTY-2}${UNSET-3}${A:+4}${EMPTY:+5}${EMPTY+6}${UNSET:-${A}}", "1346a.b.c"),
        ("${A#*.} ${A##*.} ${A%.*} ${A%%.*} ${A#x}", "b.c c a.b a a.b.c"),
    ],
)
def test_a_word_means_what_it_does_to_a_shell(word, meaning):
    assert expand(word, {"A": "a.b.c", "EMPTY": ""}) == meaning


def test_lines_join_as_in_docker():
    text = "# syntax=docker/dockerfile:1\nrun --network=none a \\ \n # note\n\n b "
    text += "'<<NO' <<-'A' 3<<B\n\t# kept\n\tA\nb\nB\nUSER x"
    run, user = instructions_in(text)
    assert (run.flags, run.rest, user.line) == ([("network", "none")], "a  b '<<NO' <<-'A' 3<<B", 10)
    assert [(each.text, each.expands) for each in run.heredocs] == [("# kept\n", False), ("b\n", True)]


def test_only_what_the_last_stage_needs_is_pulled(tmp_path):
    (path := tmp_path / "Dockerfile").write_text(
        """ARG V=1\nFROM --platform=$BUILDPLATFORM a:$V AS First\nFROM unused\nRUN --mount=type=ssh x
        FROM b-$TARGETARCH\nCOPY --from=first a b\nRUN --mount=from=c,target=/c x"""
    )
    assert stages.read(Recipe(path), "aarch64").images == ["a:1", "b-arm64", "c"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("RUN --mount=type=secret,id=a x", "type=secret"),
        ("RUN --mount=type=ssh x", "type=ssh"),
        ("RUN --network=host x", "--network=host"),
        ("RUN --security=insecure x", "--security"),
        ("ONBUILD RUN x", "ONBUILD"),
        ("COPY --chmod=u+x a b", "octal"),
        ("COPY --from=$A a b", "takes no variable"),
        ("ADD https://example.test/a.git /a", "git"),
        ("FROM --platform=linux/s390x a", "linux/s390x"),
        ("RUN <<EOF\nx", "here-document"),
        ("ENV A=${B/x/y}", "supported within"),
        ("ENV A='b", "closing"),
        ("COPY nothing /", "there is no nothing"),
        ("WORKDIR ${A:0:1}", "supported within"),
        pytest.param("RUN --mount=" + "a" * 200_000 + " x", "limit", id="long"),
        ("COPY a", "destination"),
    ],
)
def test_what_cannot_be_built_is_refused_by_name_and_line(tmp_path, text, named):
    (path := tmp_path / "Dockerfile").write_text(f"FROM a\n{text}\n")
    with pytest.raises(BuildError, match=f"line 2.*{named}"):
        stages.read(Recipe(path))


def test_variables_cannot_swell(tmp_path):
    (path := tmp_path / "Dockerfile").write_text("ARG A=x\n" + "ARG A=$A$A\n" * 20 + "FROM a")
    with pytest.raises(BuildError, match="over the limit"):
        stages.read(Recipe(path))


def test_our_own_images_are_not_pulled_by_any_spelling():
    for name in ("keyless/pin:a", "docker.io/keyless/pin:a", "index.docker.io/keyless/pin:a"):
        with pytest.raises(BuildError, match="never pulled"):
            trio.run(base.fetch, None, name, None)


def test_a_dry_run_refuses_it_too(tmp_path):
    task = write_task(tmp_path / "task", dockerfile="RUN --mount=type=secret,id=a x")
    assert (
        "type=secret"
        in keyless("image", "build", "--dry-run", task / "environment/Dockerfile", code=3).stderr
    )
    done = keyless("trial", "--dry-run", "--agent", "oracle", task, cwd=tmp_path, code=2)
    assert "type=secret" in done.stdout + done.stderr
