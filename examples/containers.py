"""Build a template with Docker, and run containers with `docker compose` in a sandbox of it.

Run it with: sudo e2b-compat run --templates base -- python examples/containers.py [BASE-TEMPLATE]
"""

import sys
import urllib.request

from e2b import Sandbox, Template

COMPOSE = """
services:
  web:
    image: tiny
    command: sh -c 'echo Hello from a container > index.html; exec httpd -f'
    ports: ["8000:80"]
    healthcheck: {test: [CMD, wget, -qO-, localhost], interval: 2s, start_period: 5m}
"""

template = (
    Template()
    .from_template(sys.argv[1] if len(sys.argv) > 1 else "base")
    .apt_install(["docker.io", "docker-cli", "docker-compose"], no_install_recommends=True)
    .run_cmd("usermod -aG docker user", user="root")
    # An image of busybox, which needs no registry. `docker pull` works here too.
    .run_cmd("tar -C /.runtime -c bin --exclude=bash | docker import - tiny")
)

if __name__ == "__main__":
    Template.build(template, "docker", on_build_logs=print)
    with Sandbox.create("docker", timeout=900) as sandbox:  # Docker's daemon is already running.
        sandbox.files.write("site/compose.yaml", COMPOSE)
        sandbox.commands.run("docker compose up --wait", cwd="site", timeout=600)
        print(urllib.request.urlopen(f"https://{sandbox.get_host(8000)}/").read().decode(), end="")
