"""`drod fleet` and its commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from drod._utils.errors import DrodError
from drod.cli import service
from drod.cli.options import ConfigArgument, DataOption, OutOption, PlainCommand, SetOption, parse_set
from drod.cli.terminal import Terminal, print_line, print_table
from drod.cli.training import resumable

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="The same training on real machines.")

ServerArgument = Annotated[Path, typer.Argument(help="The server's folder, from init.", show_default=False)]
NameArgument = Annotated[str, typer.Argument(help="The client's name.", show_default=False)]


@app.command(cls=PlainCommand)
def init(
    folder: Annotated[Path, typer.Argument(help="A new folder.", show_default=False)],
    config: ConfigArgument = None,
    address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where the clients reach the server.")
    ] = "127.0.0.1:9443",
    members: Annotated[
        list[str] | None,
        typer.Option("--client", metavar="NAME=TIER", help="A client. Repeatable. 0 is the largest tier."),
    ] = None,
    data: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="A sample of the images, to choose settings by.")
    ] = None,
    assignments: SetOption = None,
) -> None:
    """Write a folder for the server and one for each client, with settings and keys."""
    from drod import fleet

    overrides, roster = parse_set(assignments), _roster(members or [])
    folders = fleet.init(
        folder, config, address=address, clients=roster, data=data, overrides=overrides, display=Terminal()
    )
    print_table(["Client", "Folder"], ([name, str(path)] for name, path in folders.items()))
    print_line(
        f"Run `drod fleet server` on {folder / 'server'}. Move each client's folder to its machine, "
        "and run `drod fleet client` on it there."
    )


@app.command(cls=PlainCommand)
def add(
    server: ServerArgument,
    name: NameArgument,
    tier: Annotated[int, typer.Option(metavar="N", help="0 is the largest.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Its folder. The default is beside the other clients'.")
    ] = None,
) -> None:
    """Give a new client a key and a folder, or move a client to another tier."""
    from drod import fleet

    if not (folder := fleet.add(server, name, tier=tier, out=out)):
        print_line(f"{name} is now in tier {tier}, and keeps its folder and its photos.")
        return
    print_line(
        f"Move {folder} to the client's machine. A server with --watch takes it at once, and a single run "
        "that began without this name goes on without it."
    )


@app.command(cls=PlainCommand)
def revoke(server: ServerArgument, name: NameArgument) -> None:
    """Refuse a client's key from now on, also on a server that is running."""
    from drod import fleet

    fleet.revoke(server, name)
    print_line(f"The key of {name} is revoked.")


@app.command(cls=PlainCommand)
def server(
    folder: ServerArgument,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The run's folder. The default is FOLDER/run, or FOLDER/service under --watch.",
        ),
    ] = None,
    data: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="A test set. Without one, the clients score.")
    ] = None,
    extend: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="A finished run to go on from, with the clients' new data."),
    ] = None,
    deadline: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long the clients have for one request.")
    ] = 600,
    quorum: Annotated[
        float, typer.Option(metavar="SHARE", help="The share of the clients that a round needs.")
    ] = 0.5,
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where to listen, if not at the port that the clients call."),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Stay up, and learn photos as they come. The rest need this.")
    ] = False,
    min_photos: Annotated[
        int | None, typer.Option(metavar="N", help="So many waiting photos start an update. [default: 50]")
    ] = None,
    max_wait: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="So does one that has waited so long. [default: 3600]"),
    ] = None,
    margin: Annotated[
        float | None,
        typer.Option(
            metavar="POINTS", help="The accuracy that a tier may lose, also with --extend alone. [default: 2]"
        ),
    ] = None,
    keep: Annotated[
        int | None, typer.Option(metavar="N", help="How many versions stay on disk. [default: 5]")
    ] = None,
    status: Annotated[
        str | None,
        typer.Option(metavar="[HOST:]PORT", help="Serve a status page. A port alone is on loopback."),
    ] = None,
    assignments: SetOption = None,
) -> None:
    """Run the rounds with real clients. The same command resumes a run that was cut short."""
    from drod import fleet
    from drod.cli.tables import print_results

    shared: dict[str, Any] = {"out": out, "data": data, "extend": extend, "overrides": parse_set(assignments)}
    shared |= {"deadline": deadline, "quorum": quorum, "listen": listen}
    own = {"min_photos": min_photos, "max_wait": max_wait, "margin": margin, "keep": keep, "status": status}
    given: dict[str, Any] = {name: value for name, value in own.items() if value is not None}
    if watch:
        with resumable("the version in service") as terminal:
            fleet.watch_server(folder, **shared | given, display=terminal)
    if extend and margin is not None:
        shared["margin"] = given.pop("margin")
    if given:
        name = next(iter(given)).replace("_", "-")
        raise DrodError(f"--{name} needs --watch{' or --extend' * (name == 'margin')}.")
    with resumable() as terminal:
        results = fleet.server(folder, **shared, display=terminal)
    print_results(results)


@app.command(cls=PlainCommand)
def client(
    folder: Annotated[
        Path, typer.Argument(help="This client's folder, from init or add.", show_default=False)
    ],
    data: Annotated[str, typer.Option(metavar="SOURCE", help="Its own images, which never leave it.")],
    watch: Annotated[
        bool,
        typer.Option(
            "--watch", help="Stay up, bring the photos that appear in --data, and keep model.onnx current."
        ),
    ] = False,
    publish: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="With --watch: copy each model to DIR, for other users to read."),
    ] = None,
    assignments: SetOption = None,
) -> None:
    """Take part in a fleet's run, until it ends. FOLDER then holds this client's final model."""
    from drod import fleet

    overrides = parse_set(assignments)
    with resumable("where it is" if watch else "the last whole round") as terminal:
        if watch:
            fleet.watch_client(folder, data=data, publish=publish, overrides=overrides, display=terminal)
        elif publish:
            raise DrodError("--publish needs --watch. After a single run, use drod export on FOLDER.")
        else:
            fleet.client(folder, data=data, overrides=overrides, display=terminal)


@app.command(cls=PlainCommand)
def local(
    config: ConfigArgument = None,
    data: DataOption = None,
    out: OutOption = None,
    assignments: SetOption = None,
) -> None:
    """Do what `drod run` does, with a process for each client and Flower between them, on loopback."""
    from drod import fleet
    from drod.cli.tables import print_results

    overrides = parse_set(assignments)
    with resumable() as terminal:
        print_results(fleet.local(config, data=data, out=out, overrides=overrides, display=terminal))


for command in (service.status, service.rollback, service.retry, service.discard, service.remove):
    app.command(cls=PlainCommand)(command)


def _roster(members: list[str]) -> dict[str, int]:
    roster: dict[str, int] = {}
    for member in members:
        name, _, tier = (part.strip() for part in member.rpartition("="))
        if not (name and tier.isdecimal() and len(tier) < 10):
            raise DrodError(f"--client takes NAME=TIER, such as kitchen=1, not {member!r}.")
        if name in roster:
            raise DrodError(f"--client names {name} twice. Give each client its own name.")
        roster[name] = int(tier)
    return roster
