"""The built package, installed away from the checkout, with no extras."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.docs.project import Project
from tests.docs.test_code import promised
from tests.support.processes import ROOT

pytest.importorskip("build.env", reason="`make dev` installs it")  # Any folder can be `build`.
PACKAGE = ROOT / "chat_state"


def run(*command, cwd=ROOT):
    subprocess.run([str(part) for part in command], cwd=cwd, check=True)


def wheel(folder):
    """Built from the sdist, so it shows that the sdist is whole too."""
    run(sys.executable, "-m", "build", "--outdir", folder)
    [built] = folder.glob("*.whl")
    files = [path for path in PACKAGE.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert {path.suffix for path in files} == {".py", ".lua", ".html", ".css", ".js", ".typed"}
    with zipfile.ZipFile(built) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info" not in name}
    assert shipped == {str(path.relative_to(ROOT)) for path in files}
    return built


def git_url(folder):
    shutil.copytree(PACKAGE, folder / "chat_state")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    who = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init", "-q"), ("add", "."), (*who, "commit", "-qm", "all")):
        run("git", *command, cwd=folder)
    return f"django-chat-state @ git+{folder.as_uri()}"


@pytest.mark.timeout(400)
@pytest.mark.quick_for([wheel])
@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_installs_and_runs_the_readme(tmp_path, source):
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    install = ("install", "--quiet", "--no-compile", source(tmp_path / "source"))
    run(sys.executable, "-m", "pip", "--python", python, *install)
    (tmp_path / "site").mkdir()
    project = Project(tmp_path / "site", str(python), PYTHONPATH="")
    then = "import chat_state.contrib.slack, chat_state.contrib.telegram"
    assert project.follow("README.md", then).splitlines() == promised("README.md")

    project.add("mysite/settings.py", 'INSTALLED_APPS = ["chat_state", "support"]; MIDDLEWARE = []')
    project.add("mysite/settings.py", "del ROOT_URLCONF")
    assert "events: 0" in project.run("manage.py", "cleanup_expired")
