"""Start a microVM, run commands in it, and move a file in and out.

Run it with: sudo e2b-compat run -- python examples/hello.py
"""

from e2b import Sandbox

with Sandbox.create() as sandbox:
    print(f"Sandbox {sandbox.sandbox_id} is running")

    sandbox.commands.run(
        'echo "I am $(whoami) on Linux $(uname -r)"; for n in 3 2 1; do echo $n; sleep 0.3; done',
        on_stdout=lambda text: print(text, end="", flush=True),
    )

    sandbox.files.write("greeting.txt", "Hello from a microVM\n")
    sandbox.commands.run("tr a-z A-Z < greeting.txt > loud.txt")
    print(sandbox.files.read("loud.txt"), end="")

print(f"Killed; still running: {sandbox.is_running()}")
