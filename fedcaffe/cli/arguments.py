"""The `fedcaffe` command. Exit status: 0 done, 2 bad input, 1 anything else."""

from __future__ import annotations

import argparse
import logging
import sys
import traceback
from typing import Any, Callable, Sequence

from fedcaffe.cli import commands
from fedcaffe.engines.engine import ENGINES
from fedcaffe.errors import RunError
from fedcaffe.nets.resnet import STAGES, STYLES
from fedcaffe.simulation.prepared.resources import USE_LESS
from fedcaffe.version import __version__
from layers.loading.plugins import blame
from layers.loading.settings import InputError
from layers.user_code.trust import trusting

_FLAGS: dict[str, dict[str, Any]] = {
    "--solver": {"metavar": "FILE|PRESET", "help": "a solver prototxt, or a preset's name"},
    "--params": {"metavar": "YAML", "help": "default: the experiment.yaml beside the solver"},
    "--engine": {"choices": ENGINES, "default": "auto", "help": "auto: real Caffe if it imports"},
    "--gpu": {"metavar": "IDS", "help": "such as 0,1, a worker each; none for the CPU"},
    "--workers": {"type": int, "metavar": "N", "help": "processes; default: one a core"},
    "--data": {"metavar": "PATH", "help": "the data, or module:callable; default: download it"},
    "--weights": {"metavar": "FILE", "help": "start from these, in place of the warm-up"},
    "--train-warmup": {"action": "store_true", "help": "train the warm-up, in place of weights"},
    "--rounds": {"type": int, "metavar": "N", "help": "the last round"},
    "--seed": {"type": int, "metavar": "N", "help": "decides every random draw"},
    "--set": {
        "action": "append",
        "default": [],
        "metavar": "KEY=VALUE",
        "help": "override a setting; `fedcaffe list` names them",
    },
    "--out": {"metavar": "DIR", "help": "default: a new folder under runs/"},
    "--resume": {"action": "store_true", "help": "continue what is in that folder"},
    "--seeds": {"type": int, "nargs": "+", "metavar": "N", "help": "in place of the file's"},
    "--trust-code": {"action": "store_true", "help": "let a run folder's unknown Python run"},
    "--ray": {"metavar": "ADDRESS", "help": "spread the work over this Ray cluster"},
}
_SWEEP = "--engine --gpu --workers --data --set --out --resume --seeds --ray --trust-code"
_STUDY = (
    "--solver --params --engine --data --weights --train-warmup --rounds --seed --set --trust-code"
)


class _Once(argparse.Action):
    """Stores a flag's value, and refuses a second, which would silently replace the first."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        given = vars(namespace).setdefault("given", set())
        if self.dest in given:
            raise InputError(f"{flag} is given twice; give it once")
        given.add(self.dest)
        setattr(namespace, self.dest, values)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fedcaffe", description="Federated backdoor experiments.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], None], flags: str = "") -> Any:
        name = run.__name__.rstrip("_")
        sub = subparsers.add_parser(
            name, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        sub.set_defaults(run=run)
        sub.register("action", None, _Once)
        for flag in flags.split():
            sub.add_argument(flag, **_FLAGS[flag])
        return sub.add_argument

    command(commands.train, f"{_STUDY} --gpu --workers --out --resume --ray")
    command(commands.check, f"{_STUDY} --workers")
    add = command(commands.init)
    add("preset", help="a preset's or a sweep's name")
    add("folder", nargs="?", help="default: a folder of that name")
    add = command(commands.partition, _STUDY)
    add("--plot", metavar="FILE", help="draw the partition, as .pdf or .png")
    add = command(commands.sweep, f"--solver {_SWEEP}")
    add("file", help="a sweep file, or a shipped sweep's name")
    add = command(commands.rank, _SWEEP)
    add("file", nargs="?", help="a table of defences against attacks; default: the standard one")
    several = {"metavar": "NAME", "action": "append", "default": []}
    add("--defence", **several, help="run only this: an entry, a name or module:Class; repeatable")
    add("--attack", **several, help="the same for an attack; with --defence, only where they meet")
    add("--name", **several, help="what the report calls each --defence, or each --attack")
    add("--vary", metavar="KEY=[VALUES]", help="run the defence under each value of a setting")
    add("--baseline", **several, help="a defence to run beside it, under --vary; repeatable")
    add = command(commands.report, "--out")
    add("runs", nargs="+", metavar="RUN", help="run folders, or folders of them")
    flags = "--solver --params --engine --gpu --workers --data --set --trust-code"
    add = command(commands.evaluate, flags)
    add("folder", nargs="?", metavar="RUN", help="a run; or give --solver and --weights")
    add("--weights", metavar="FILE", help="score these, in place of the run's last model")
    add = command(commands.repair, "--engine --gpu --workers --data --set --out --trust-code")
    add("folder", metavar="RUN", help="a finished run, which stays as it is")
    add = command(commands.replay, "--engine --data --set --trust-code")
    add("folder", metavar="RUN", help="a run that was trained with save_updates")
    add("--out", metavar="DIR", help="also write defence.csv and participants.csv there")
    add = command(commands.export, "--engine --data")
    add("folder", metavar="RUN")
    add("file", help="the state dict to write, as .pt or .safetensors")
    add("--half", action="store_true", help="in half precision")
    add = command(commands.resnet)
    add("--depth", type=int, choices=STAGES, default=18)
    add("--style", choices=STYLES, default="cifar10", help="whose stem, widths and data layers")
    add("--deploy", action="store_true", help="the net from images to probabilities")
    command(commands.list_)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    log = logging.getLogger("fedcaffe")
    progress, problems = logging.StreamHandler(sys.stdout), logging.StreamHandler(sys.stderr)
    progress.addFilter(lambda record: record.levelno < logging.WARNING)
    problems.setLevel(logging.WARNING)
    problems.setFormatter(logging.Formatter("warning: %(message)s"))
    log.handlers, log.propagate = [progress, problems], False
    log.setLevel(logging.INFO)
    try:
        options = _parser().parse_args(arguments)
        with trusting(getattr(options, "trust_code", False)):
            options.run(options)
    except (InputError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("\nInterrupted. The same command with --resume continues a run.", file=sys.stderr)
        return 1
    except MemoryError as error:
        print(f"error: out of memory ({error}); {USE_LESS}", file=sys.stderr)
        return 1
    except Exception as error:
        if not blame(error):
            raise
        traceback.print_exc()
        print(f"error: {blame(error)}", file=sys.stderr)
        return 1
    finally:
        log.handlers, log.propagate = [], True
    return 0
