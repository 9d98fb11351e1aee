"""A runner for Python subprocesses that import this checkout."""

import os
import subprocess
import sys

from conftest import ROOT


def run_python(*arguments, timeout=200):
    """Run Python with `arguments`, assert exit status 0, and return the completed process."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": search_path},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stderr
    return result
