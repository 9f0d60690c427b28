"""Build a template with a web server already running in it, and start a sandbox from it.

Run it with: sudo e2b-compat run --templates base -- python examples/custom_template.py
"""

import urllib.request

from e2b import Sandbox, Template, wait_for_port

template = (
    Template()
    .from_base_image()
    .set_envs({"GREETING": "Hello from a template"})
    .set_workdir("/srv/site")
    .run_cmd('echo "$GREETING" > index.html')
    .set_start_cmd("python3 -m http.server 8000", wait_for_port(8000))
)

if __name__ == "__main__":
    Template.build(template, "greeter", memory_mb=512, on_build_logs=print)
    with Sandbox.create("greeter") as sandbox:
        print(urllib.request.urlopen(f"https://{sandbox.get_host(8000)}/").read().decode(), end="")
