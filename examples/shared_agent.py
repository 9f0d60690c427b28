"""Build a coding agent's template, and publish it to every team under the name that E2B gives it.

Run it with: sudo e2b-compat run --templates base -- python examples/shared_agent.py

Publishing takes the operator's key. Flags such as --data-dir are passed on to that command.
"""

import subprocess
import sys

from e2b import Sandbox, Template

# It holds no API key, since every team will be able to read its files.
template = Template().from_base_image().npm_install("@openai/codex", g=True)

if __name__ == "__main__":
    Template.build(template, "our-codex", on_build_logs=print)
    publish = [sys.executable, "-m", "e2b_compat", "publish", "our-codex", "codex", *sys.argv[1:]]
    subprocess.run(publish, check=True)
    with Sandbox.create("codex") as sandbox:  # With any team's key.
        print(sandbox.commands.run("codex --version").stdout, end="")
