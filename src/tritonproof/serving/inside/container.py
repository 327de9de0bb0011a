"""Run a container as if it were a process, so that the supervisor can treat it like any server.

It prints the container's log, and removes the container when either of the two ends.
"""

import contextlib
import json
import signal
import sys

import docker


def main(settings_json: str) -> int:
    """Run a container with these settings of the docker SDK, and return its exit status."""
    settings = json.loads(settings_json)
    settings["ports"] = {port: tuple(host) for port, host in settings.get("ports", {}).items()}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    engine = docker.from_env()
    try:
        container = engine.containers.create(**settings)
        container.start()
        for chunk in container.logs(stream=True, follow=True):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
        return int(container.wait()["StatusCode"])
    except docker.errors.DockerException as error:
        print(f"Docker failed: {error}")
        return 1
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # By name, since the signal may have come before `create` returned.
        with contextlib.suppress(docker.errors.NotFound):
            engine.api.remove_container(settings["name"], force=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
