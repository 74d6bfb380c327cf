import pytest

from keyless import WorkspaceError
from keyless.guest.program.trees import FILE, LINK, Entry
from keyless.workspaces.unpacking import Unpacker


def tree(*entries):
    return iter(
        [b"".join(Entry(kind, 0o6777, 0, 0, name).holding(text.encode()) for name, kind, text in entries)]
    )


@pytest.fixture
def target(tmp_path):
    (tmp_path / "outside").write_text("private")
    (target := tmp_path / "target").mkdir()
    (target / "up").symlink_to(tmp_path)
    (target / "alias").symlink_to(tmp_path / "outside")
    return target


@pytest.mark.parametrize(
    "entries",
    [
        [("../outside", FILE, "x")],
        [("up/outside", FILE, "x")],
        [("alias", FILE, "x")],
        [("a", LINK, ".."), ("a/outside", FILE, "x")],
        [("a", LINK, "."), ("b", LINK, "a/../outside")],
        [("/outside", FILE, "x")],
        [("a", b"?", "")],
    ],
)
def test_nothing_reaches_outside_the_target(target, entries):
    Unpacker(target, 100).unpack(tree(*entries), ())
    assert {path.name: path.is_dir() or path.read_text() for path in target.parent.iterdir()} == {
        "outside": "private",
        "target": True,
    }
    made = [path for path in target.iterdir() if path.name in ("a", "b")]
    assert all(path.is_dir() and path.resolve().is_relative_to(target) for path in made)


def test_modes_are_tamed(target):
    Unpacker(target, 100).unpack(tree(("a", FILE, "x")), ())
    assert (target / "a").stat().st_mode & 0o7102 == 0o100


@pytest.mark.parametrize("folder", [".git", "sub/.GIT", "bare"])
@pytest.mark.parametrize("name", ["Config", "commondir", "hooks/post-checkout"])
def test_what_git_would_run_is_set_aside(target, folder, name):
    names = [name, "HEAD", "objects/a", "refs/a"]
    Unpacker(target, 100).unpack(tree(*((f"{folder}/{each}", FILE, "x") for each in names)), ())
    assert not (target / folder / name).exists()
    assert len(list(target.glob("**/*.from-sandbox"))) == 1


def test_a_copy_over_the_budget_or_cut_short_is_an_error_and_spares_the_old_file(target):
    (target / "a").write_text("old")
    with pytest.raises(WorkspaceError, match="raise --disk"):
        Unpacker(target, 3).unpack(tree(("a", FILE, "four")), ())
    with pytest.raises(WorkspaceError, match="broke off"):
        Unpacker(target, 9999).unpack(iter([next(tree(("a", FILE, "x" * 2000)))[:1000]]), ())
    assert (target / "a").read_text() == "old"
