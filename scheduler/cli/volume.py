"""`berth volume ...`"""

from argparse import Namespace

from scheduler.cli import output
from scheduler.client import Client


def volume_list(args: Namespace) -> None:
    with Client(args.database_url) as client:
        volumes = client.volumes()
    rows = [(v.volume, v.node or "(unbound)", v.shared, v.writers) for v in volumes]
    output.show(
        args, volumes, lambda: output.table("VOLUME NODE SHARED WRITERS", rows, "No volumes.")
    )


def volume_remove(args: Namespace) -> None:
    with Client(args.database_url) as client:
        client.remove_volume(args.name)
    output.show(args, {"removed": [args.name]}, f"removed {args.name}; any files stay on its node")
