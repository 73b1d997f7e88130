"""Starts the `stridemesh` command, which is a program of its own inside the package."""

import os
import signal
import sys
import sysconfig
from pathlib import Path


def main() -> None:
    program = Path(__file__).with_name("bin") / "stridemesh"
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # An mpiexec from pip lies there, in a venv that need not be active.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    try:
        os.execv(program, [str(program), *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"stridemesh: cannot start {program}: {error.strerror}")


if __name__ == "__main__":
    main()
