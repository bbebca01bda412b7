"""The `szmod` command's arguments."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from szmod.experiments import settings
from szmod.experiments.architectures import ARCHITECTURES

OPTIONAL_MODULES = ("matplotlib", "skimage", "safetensors", "PIL")
MODEL_HELP = (
    "FILE.py:NAME or MODULE:NAME of a function from images in [0, 1] to scores, or of its "
    "factory; or a file from `szmod train`"
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _make_parser().parse_args(argv)
    try:
        from szmod.experiments import commands  # --help works without the extras

        getattr(commands, f"run_{arguments.command}")(arguments)
    except KeyboardInterrupt:
        hint = "" if arguments.command == "attack" else "; the same command resumes"
        print(f"szmod: interrupted{hint}", file=sys.stderr)
        return 130
    except Exception as error:
        if (message := _format_user_error(error)) is None:
            raise
        print(f"szmod: {message}", file=sys.stderr)
        return 1
    return 0


def _format_user_error(error: Exception) -> str | None:
    """Returns a one-line message for a user error, or None for an internal error."""
    if (
        isinstance(error, ModuleNotFoundError)
        and str(error.name).partition(".")[0] in OPTIONAL_MODULES
    ):
        return f"{error}; install szmod[experiments]"
    # torch has no dedicated exception type for a failed CPU allocation.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
        return f"out of memory at these sizes: {error}"
    return str(error) if isinstance(error, OSError | ValueError | TypeError) else None


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "szmod", description="The paper's experiments, and a robustness test."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, description, add_arguments in (
        ("reproduce", "reproduce one of the paper's figures or tables", _add_reproduce_arguments),
        ("train", "train the CIFAR-10 classifiers of Table 1", _add_train_arguments),
        ("attack", "test a classifier against sparse perturbations", _add_attack_arguments),
    ):
        add_arguments(commands.add_parser(name, help=description, description=description))
    return parser


# fmt: off
def _add_reproduce_arguments(parent: argparse.ArgumentParser) -> None:
    experiments = parent.add_subparsers(dest="name", required=True)
    for name, experiment in settings.EXPERIMENTS.items():
        defaults = settings.format_settings(experiment)
        parser = experiments.add_parser(
            name, help=experiment.description, description=experiment.description,
            epilog=f"settings for --set, with their defaults:\n{defaults}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        add = parser.add_argument
        add("--full", action="store_true", help="the paper's size, not the quick one")
        add("--out", type=Path, metavar="DIRECTORY",
            help=f"default: results/{name}, or results/{name}-full")
        add("--set", action="append", default=[], metavar="NAME=VALUE",
            help="change one of the settings below; may be repeated")
        inputs = _add_data_arguments(parser) if name in ("mnist", "cifar10") else []
        if name == "cifar10":
            inputs += [
                add("--trained", type=Path, dest="model_directory", metavar="DIRECTORY",
                    help="from `szmod train`; missing classifiers are trained into it"),
                add("--model", action="append", default=[], dest="user_model_names",
                    metavar="MODEL", help=f"adds rows: {MODEL_HELP}"),
                _add_device_argument(parser),
            ]
        parser.set_defaults(input_names=[argument.dest for argument in inputs])


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"of {', '.join(ARCHITECTURES)}; default: all")
    _add_data_arguments(parser)
    add("--out", type=Path, default=Path("models"), metavar="DIRECTORY",
        help="existing classifiers are kept; default: models")
    add("--epochs", type=_make_setting_parser("epochs", int), default=3, help="default: 3")
    add("--width", type=_make_setting_parser("width", float), default=0.25,
        help="scales the channels, and 1 is the standard size; default: 0.25")
    _add_device_argument(parser)


def _add_attack_arguments(parser: argparse.ArgumentParser) -> None:
    add, source = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    add("model", help=MODEL_HELP)
    source.add_argument("--images", type=Path, metavar="PATH",
        help="a directory with a subdirectory for each class, or an .npz file of `images` and "
             "`labels`")
    source.add_argument("--cifar10", type=Path, metavar="DIRECTORY",
        help="use CIFAR-10's test images")
    _add_download_argument(parser)
    add("--first", type=_make_setting_parser("first", int), default=0,
        help="the index of the first image; default: 0")
    add("--count", type=_make_setting_parser("count", int),
        help="the number of images; default: all")
    options = [
        add("--pixels", type=_parse_pixels, default="2%",
            help="the number that may change: 20, or 2%% (the default)"),
        add("--max-change", type=float, default=0.5,
            help="the maximum change of a channel in [0, 1]; default: 0.5"),
        add("--max-queries", type=int, default=1000,
            help="the query budget of each image, always exhausted; default: 1000"),
        add("--target", type=int, dest="targets", metavar="CLASS",
            help="the class index that the model must predict; default: any incorrect class"),
        add("--universal", action="store_true", help="one perturbation for all images"),
        add("--three-valued", action="store_true",
            help="a channel changes by --max-change, or not at all"),
        add("--method", choices=("search", "paper"), default="search",
            help="paper: the paper's algorithm, with a query for each channel of each pixel in "
                 "a step; default: search"),
        add("--batch-size", type=int, default=64,
            help="the maximum number of images in a model call; default: 64"),
        add("--seed", type=int, default=0, help="default: 0"),
    ]
    parser.set_defaults(option_names=[argument.dest for argument in options])
    add("--out", type=Path, default=Path("results/attack"), metavar="DIRECTORY",
        help="a previous attack's files are overwritten; default: results/attack")
    _add_device_argument(parser)
# fmt: on


def _add_data_arguments(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    data = parser.add_argument(
        "--data", type=Path, default="data", dest="data_directory", metavar="DIRECTORY",
        help="contains the official files; default: data",
    )  # fmt: skip
    return [data, _add_download_argument(parser)]


def _add_download_argument(parser: argparse.ArgumentParser) -> argparse.Action:
    return parser.add_argument("--download", action="store_true", help="download missing files")


def _add_device_argument(parser: argparse.ArgumentParser) -> argparse.Action:
    return parser.add_argument("--device", type=_parse_device, default="cpu", help="default: cpu")


def _parse_device(text: str) -> str:
    try:
        torch.zeros(1, device=text).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise argparse.ArgumentTypeError(f"cannot use '{text}': {reason}") from error
    return text


def _parse_pixels(text: str) -> int | float:
    try:
        if text.endswith("%"):
            return float(text[:-1]) / 100
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be like 20, 2% or 0.02, got '{text}'") from None


def _make_setting_parser(name: str, number_type: type) -> Callable[[str], float]:
    def parse_setting(text: str) -> float:
        try:
            return settings.parse_number(name, text, number_type)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_setting
