"""Asking other programs, such as git, for facts that a run can do without."""

import os
import subprocess


def output_of(*command: str, given: str = "") -> str:
    """Nothing where the program is missing or has no answer."""
    try:
        result = subprocess.run(command, input=given.encode(), capture_output=True)
    except OSError:
        return ""
    return "" if result.returncode else os.fsdecode(result.stdout).rstrip()
