"""tools/create_venv.sh, with which `make` selects an interpreter."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "tools/create_venv.sh"
MAJOR, MINOR = sys.version_info[:2]
REQUIRED_VERSION = f"{MAJOR}.{MINOR}"


def write_executable(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def write_python(path, minor=MINOR):
    """Write an interpreter that reports version `minor`, and whose `-m venv` only logs itself."""
    set_version = f"import sys; sys.version_info = ({MAJOR}, {minor})"
    return write_executable(
        path,
        f'[ "$1" = -c ] && exec "{sys.executable}" -c "{set_version}\n$2" "$3"\n'
        'echo "$0 $*" > venv.log',
    )


def write_venv(directory, minor):
    write_python(directory / ".venv/bin/python", minor)
    write_executable(directory / ".venv/bin/pip", "")


@pytest.fixture
def project(tmp_path):
    """A checkout on a machine whose `python3` is too new, and whose versioned shim fails."""
    (tmp_path / ".python-version").write_text(f"{REQUIRED_VERSION}\n")
    write_python(tmp_path / "shims/python3", MINOR + 1)
    write_executable(tmp_path / f"shims/python{REQUIRED_VERSION}", "exit 127")
    (tmp_path / "shims/cat").symlink_to(shutil.which("cat"))
    return tmp_path


def create_venv(project, **variables):
    """Return the script's result, and the interpreter that created .venv, if one did."""
    environment = {"PATH": f"{project}/shims:{project}/bin", "HOME": str(project)} | variables
    result = subprocess.run(
        [shutil.which("bash"), SCRIPT], cwd=project, env=environment, capture_output=True, text=True
    )
    log = project / "venv.log"
    if not log.exists():
        return result, None
    return result, Path(log.read_text().removesuffix(" -m venv --clear .venv\n"))


@pytest.mark.parametrize(
    "path",
    [f"bin/python{REQUIRED_VERSION}", f".pyenv/versions/{REQUIRED_VERSION}.1/bin/python3"],
)
def test_finds_the_required_version_behind_a_failing_shim(project, path):
    python = write_python(project / path)
    assert create_venv(project)[1] == python


def test_missing_python_error_includes_install_command(project):
    result, python = create_venv(project)
    assert (result.returncode, python) == (1, None)
    assert f"uv python install {REQUIRED_VERSION}" in result.stderr


def test_python_variable_selects_a_later_version(project):
    write_venv(project, MINOR)
    assert create_venv(project, PYTHON="python3")[1] == project / "shims/python3"


def test_python_variable_rejects_an_earlier_version(project):
    write_venv(project, MINOR)
    result, python = create_venv(project, PYTHON=str(write_python(project / "old", MINOR - 1)))
    assert (result.returncode, python) == (1, None)
    assert f"is not a working Python {REQUIRED_VERSION} or later" in result.stderr


@pytest.mark.parametrize(
    ("minor", "is_installed", "is_replaced"),
    [
        (MINOR - 3, True, True),
        (MINOR, False, False),
        (MINOR + 1, False, True),
        (MINOR + 1, True, False),
    ],
)
def test_replaces_only_an_unusable_venv(project, minor, is_installed, is_replaced):
    required_python = write_python(project / "bin/python3")
    write_venv(project, minor)
    if is_installed:
        (project / ".venv/installed").touch()
    result, python = create_venv(project)
    assert result.returncode == 0, result.stderr
    assert python == (required_python if is_replaced else None)
