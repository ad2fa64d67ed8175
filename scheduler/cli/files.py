"""Reading the manifests named on a command line."""

import sys
from collections.abc import Sequence

from scheduler.model import document
from scheduler.model.errors import InvalidInput
from scheduler.model.manifest import Manifest, validate


def read_files(paths: Sequence[str]) -> Manifest:
    documents = []
    for path in dict.fromkeys(paths):
        try:
            with open(
                sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-"
            ) as file:
                content = file.read(document.MAX_BYTES + 1)
        except OSError as error:
            raise InvalidInput(f"{path}: {error.strerror}") from error
        documents += document.read("<stdin>" if path == "-" else path, content)
    return validate(documents)
