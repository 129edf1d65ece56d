"""The git commit of the user's script."""

import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple


class GitState(NamedTuple):
    commit: str
    dirty: bool

    @property
    def tag(self) -> str:
        return f"git-{self.commit[:12]}" + ("-dirty" if self.dirty else "")


def _users_script() -> Path | None:
    """Return the running script, or None in a notebook and under an installed command such as `hf-ppo`."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    installed = [*site.getsitepackages(), sysconfig.get_path("scripts"), str(Path(__file__).parents[1])]
    if file is None or any(Path(file).resolve().is_relative_to(Path(folder).resolve()) for folder in installed):
        return None
    return Path(file).resolve() if Path(file).is_file() else None


def git_state() -> GitState | None:
    """Return the git state of the script's folder, or else of the working folder. None if it is in no repository."""
    if shutil.which("git") is None:
        return None
    script = _users_script()

    def git(*arguments: str) -> str:
        folder = script.parent if script else None
        result = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, errors="replace")
        return result.stdout.strip() if result.returncode == 0 else ""

    if not (commit := git("rev-parse", "--verify", "HEAD")):
        return None
    # Untracked files are mostly outputs, so they do not make the tree dirty. An untracked script does.
    changes = git("status", "--porcelain", "--untracked-files=no")
    return GitState(commit, bool(changes or (script and git("status", "--porcelain", "--", script.name))))
