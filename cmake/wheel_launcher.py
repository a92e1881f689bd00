#!/usr/bin/env python
"""Starts the `narrowbit` program inside the installed package, without importing PyTorch."""

import os
import signal
import sys
from importlib.metadata import distribution

program = str(distribution("narrowbit").locate_file("narrowbit/bin/narrowbit"))
signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
os.execv(program, ["narrowbit", *sys.argv[1:]])
