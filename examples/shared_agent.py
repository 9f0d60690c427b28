"""Build a coding agent's template, and publish it to every team under the name that E2B gives it.

Run it with: sudo e2b-compat run --templates base -- python examples/shared_agent.py

Publishing takes the operator's key. Flags such as --data-dir are passed on to that command.
"""

import argparse
import subprocess
import sys

from e2b import Sandbox, Template

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--base", default="base", help="the template to start from")
    arguments, flags = parser.parse_known_args()

    # It holds no API key, since every team will be able to read its files.
    template = Template().from_template(arguments.base).npm_install("@openai/codex", g=True)
    Template.build(template, "our-codex", on_build_logs=print)
    publish = [sys.executable, "-m", "e2b_compat", "publish", "our-codex", "codex", *flags]
    subprocess.run(publish, check=True)
    with Sandbox.create("codex") as sandbox:  # With any team's key.
        print(sandbox.commands.run("codex --version").stdout, end="")
