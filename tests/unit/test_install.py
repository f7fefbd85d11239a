"""A wheel and a git URL each install outside the checkout and run the main job."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ["runtime", "dialects", "backends", "passes", "compiler", "frontends", "tools"]
PACKAGED = ["pyproject.toml", "README.md", *FOLDERS]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", source.parent, source)
    (built,) = source.parent.glob("fgc-*.whl")
    return built


def git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message", "Package")
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("distribute", [wheel, git_url])
def test_an_installed_copy_runs_the_main_job(distribute, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in PACKAGED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    shutil.copy(ROOT / ".gitignore", source)
    run(*PIP, "install", *OFFLINE, "--target", site, distribute(source))
    shutil.rmtree(source)

    def files(base):
        packaged = (path for name in PACKAGED for path in (base / name).rglob("*.*"))
        return {path.relative_to(base) for path in packaged if "__pycache__" not in path.parts}

    assert files(site / "fgc") == files(ROOT)
    search = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    outside = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": search, "FGC_CACHE_DIR": str(tmp_path / "cache")},
    }
    where = run(sys.executable, "-c", "import fgc.compiler as c; print(c.__file__)", **outside)
    assert where.startswith(str(site))
    program = shutil.copy(ROOT / "examples" / "bias_gelu.mlir", tmp_path)
    output = run(sys.executable, site / "bin" / "fgc", "run", program, "--shape=M=12800,N=8,K=8", **outside)
    assert "every element is right" in output
    assert "epi.matmul" in run(sys.executable, site / "bin" / "fgc-opt", program, **outside)
