"""The Compose stack's settings, as Compose resolves them, and what they become on loopback."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from tests.deploy.environments import ROOT


def compose_config(*overrides, **variables):
    tools = os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]])
    compose = shutil.which("docker-compose", path=tools)
    assert compose or shutil.which("docker"), "Install Docker, or conda-forge's package `docker-compose`."
    files = [f"--file={ROOT / 'docker' / name}" for name in ("compose.yaml", *overrides)]
    command = [*([compose] if compose else ["docker", "compose"]), *files, f"--env-file={os.devnull}"]
    done = subprocess.run(
        [*command, "--profile=tools", "config", "--format=json"],
        env={"PATH": tools, "HOME": str(Path.home()), **variables},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


class Stack:
    """Each service's settings, with addresses and paths swapped for local ones as `moves` says."""

    def __init__(self, config):
        self.config = config
        self.moves = {"0.0.0.0": "127.0.0.1"}

    def local(self, text):
        pattern = "|".join(map(re.escape, sorted(self.moves, key=len, reverse=True)))
        return re.sub(pattern, lambda found: str(self.moves[found[0]]), text)

    def command(self, name):
        service = self.config["services"][name]
        return list(map(self.local, [*(service.get("entrypoint") or []), *(service.get("command") or [])]))

    def health_check(self, name):
        kind, *command = self.config["services"][name]["healthcheck"]["test"]
        assert kind == "CMD"
        return list(map(self.local, command))

    def environment(self, name, python=None):
        """Nothing of the test's own leaks in, as in a container."""
        given = self.config["services"][name].get("environment", {})
        path = os.pathsep.join([*([str(Path(python).parent)] if python else []), os.defpath])
        return {
            "PATH": path,
            "LANG": "C.UTF-8",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            **{key: self.local(value) for key, value in given.items()},
        }
