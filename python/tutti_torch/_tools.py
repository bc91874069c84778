"""The package's commands. Each becomes the program of its name that the package carries."""

import os
import signal
import sys
from pathlib import Path


def run(name: str | None = None) -> None:
    program = Path(__file__).with_name("bin") / (name or Path(sys.argv[0]).name)
    for ignored in signal.SIGPIPE, signal.SIGXFSZ:  # Python's choice would pass to the program.
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(program, [program.name, *sys.argv[1:]])
