"""Clients in processes of their own."""

import json
import os
import subprocess
import sys


def clean_environment():
    return {"PATH": os.environ["PATH"]}


def client_environment(server):
    printed = subprocess.check_output(
        [sys.executable, "-m", "e2b_compat", "env", "--json", "--data-dir", server.data],
        env=clean_environment(),
    )
    return clean_environment() | json.loads(printed)


def output_of(command, environment, **options):
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def cli(command, *arguments, program=(sys.executable, "-m", "e2b_compat"), **options):
    argv = [*program, command, *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=300, **options)


def operate(server, *arguments, status=0):
    """Return an operator's command's output, or its one line of complaint."""
    result = cli(*arguments, "--data-dir", server.data, env=clean_environment())
    assert result.returncode == status and result.stderr.count("\n") <= 1, result.stderr
    return result.stderr if status else result.stdout
