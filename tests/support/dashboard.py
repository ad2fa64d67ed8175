"""A real `berth ui` process on a port of its own."""

import re
import subprocess
from contextlib import contextmanager

from tests.support.programs import command, environment


@contextmanager
def dashboard(url, *args):
    """Yields its address. The port is bound by then, so a request waits until it is served."""
    with subprocess.Popen(
        command("berth", "ui", "--listen", "127.0.0.1:0", *args),
        env=environment(url),
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            [address] = re.findall(r"http://\S+", process.stdout.readline())
            yield address
        finally:
            process.kill()
