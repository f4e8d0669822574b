"""Runs installed commands and Python, each in a new interpreter."""

import subprocess
import sys
import sysconfig
from pathlib import Path


def shell(line, **options):
    command, *args = line.split()
    argv = [Path(sysconfig.get_path("scripts"), command), *args]
    return subprocess.run(argv, capture_output=True, text=True, **options)


def python(code, *flags):
    return subprocess.run([sys.executable, *flags, "-c", code], capture_output=True, text=True)
