"""The entry point: gathers the commands, and turns errors into messages and exit codes."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, get_type_hints

import click
import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup
from typer.main import get_command_name

from fedprompt.cli import coordinator, inputs, models, pages, simulation, site
from fedprompt.cli.display import printable
from fedprompt.common import own_process
from fedprompt.common.errors import InputError, RunError, first_line

# For each reader, the commands in the order of use, with the arguments of an example.
READERS: dict[str, dict[Callable[..., None], str]] = {
    "To try a study on one machine": {
        simulation.demo: "--out runs/demo",
        inputs.check: "images/ --sheet sheet.png",
        simulation.simulate: (
            "--data images/ --backbone ViT-B-32:openai --method oneshot --out runs/first"
        ),
        simulation.report: "runs/first",
    },
    "To use a model": {
        models.evaluate: "runs/first other-hospital/ --out validation",
        models.calibrate: "runs/first labelled/ --flag melanoma --out calibrated.safetensors",
        models.predict: "runs/first new-images/ --uncertainty",
        models.export: "runs/first --out model.onnx",
    },
    "For the consortium's lead": {
        coordinator.provision: "--host study.example.org --site north --lead chair --out kits",
        coordinator.server: "kits/server --runs runs",
        coordinator.survey: "study.toml --kit kits/chair --out survey.html",
        coordinator.submit: "study.toml --kit kits/server --wait",
        coordinator.status: "--kit kits/server",
        coordinator.stop: "--kit kits/server",
        coordinator.download: "skin --kit kits/chair --out runs/skin",
        coordinator.revoke: "south --kit kits/server",
        coordinator.renew: "--kit kits/server",
    },
    "For a hospital's engineer": {
        site.keygen: "--out site.key",
        inputs.pull: "ViT-B-32:openai",
        site.site: "kits/north --data images/ --state state",
        site.studies: "state",
        site.approve: "state CODE",
        site.decline: "state CODE",
        site.audit: "state --out record.html",
        site.repair: "state",
        inputs.clear_cache: "state",
    },
    "To steer and watch in a browser": {
        pages.console: "state",
        coordinator.monitor: "runs",
    },
    "For a researcher": {
        simulation.compare: (
            "--data images/ --methods oneshot,fedmap,local --seeds 3 --out runs/compare"
        ),
        inputs.backbones: "",
        inputs.codebook: "--check skin-lesions --backbone ViT-B-32:openai",
        simulation.partition: "--demo --clients 3 --out sites",
    },
}


class ByReader(TyperGroup):
    """Lists the commands under the reader who needs them."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for reader, commands in READERS.items():
            names = [get_command_name(command.__name__) for command in commands]
            with formatter.section(reader):
                formatter.write_dl(
                    [(n.ljust(width), self.commands[n].get_short_help_str(200)) for n in names]
                )


class WithExample(TyperCommand):
    def format_arguments(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Typer lists them with the options. Newer releases of Click would list them again."""

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Example"):
            formatter.write(f"  {self.epilog}\n")  # Unwrapped, to be copied.

    def get_help(self, ctx: click.Context) -> str:
        # Newer releases of Click drop the help that Typer gives an argument.
        hints = get_type_hints(self.callback, include_extras=True)
        for each in self.params:
            if isinstance(each, TyperArgument):
                each.help = hints[each.name or ""].__metadata__[0].help
        # Typer escapes "[required]" for Rich, even where Rich does not print it.
        return super().get_help(ctx).replace("\\[", "[")


app = typer.Typer(
    cls=ByReader,
    epilog="Run `fedprompt COMMAND --help` to see a command's options and an example.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in READERS.values():
    for command, arguments in commands.items():
        example = f"fedprompt {get_command_name(command.__name__)} {arguments}"
        app.command(cls=WithExample, epilog=example.strip())(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fedprompt {metadata.version('fedprompt')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Hospitals adapt a frozen image model together, without pooling their images.

    Each hospital is a site, which trains on its own images. A server, the coordinator, combines
    what the sites learn. One such training is a study. To see one, run `fedprompt demo`.
    """


def main() -> None:
    own_process.claim()
    atexit.register(gc.freeze)  # Or exiting takes a second, to collect PyTorch's modules.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack the letters of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (InputError, RunError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        place = f" ({os.fsdecode(error.filename)})" if isinstance(error.filename, str) else ""
        print(f"Error: {printable(first_line(error) + place)}.", file=sys.stderr)
        sys.exit(1)
    except ModuleNotFoundError as error:
        print(
            f"Error: This command needs the package {error.name}, which a coordinator's or a "
            "lead's installation lacks. Install fedprompt with all its dependencies.",
            file=sys.stderr,
        )
        sys.exit(2)
