"""The flags. Each is stored under the name of the library's argument, and only if it is given."""

import argparse
import json
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

_EXAMPLE = """example:
  jaxmap fit model.py returns.csv --by currency --coordinates sigma=log --cross-check
"""


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser, fit = build()
    args = parser.parse_args(argv)
    if not args.cross_check and (args.draws or args.chains or args.max_fits is not None):
        fit.error("--draws, --chains and --max-fits apply to --cross-check, which is not given")
    for name in ("set", "columns", "coordinates", "init"):
        if (given := getattr(args, name)) is not None:
            setattr(args, name, _merged(fit, name, given))
    return args


def build() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    """The parsers of ``jaxmap`` and of ``jaxmap fit``."""
    style: dict[str, Any] = {
        "epilog": _EXAMPLE,
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }
    parser = argparse.ArgumentParser(
        "jaxmap", description="Certified posterior modes for one data set or a million.", **style
    )
    parser.add_argument("--version", action="version", version=f"jaxmap {_version()}")
    fit = parser.add_subparsers(required=True, dest="command").add_parser(
        "fit",
        help="fit a model to the data in a file",
        description="Find the posterior mode for a data set, or for each group or window in it.",
        usage="jaxmap fit MODEL.py DATA [options]",
        prog="jaxmap fit",
        **style,
    )
    fit.add_argument("model", type=Path, metavar="MODEL.py", help="a file that defines `model`")
    fit.add_argument("data", type=Path, metavar="DATA", help="CSV, TSV, Parquet, XLSX or Stan JSON")
    for section in (_data_flags, _fit_flags, _check_flags, _output_flags, _reading_flags):
        section(fit)
    return parser, fit


def _data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data sets").add_argument
    add("--by", **_NAMES, metavar="COL,...", help="make one fit per group of these columns")
    add("--order", metavar="COL", help="sort each group's rows by this column")
    add("--window", type=int, metavar="N", help="fit each run of N rows")
    add("--step", type=int, metavar="N", help="rows from one window to the next (default 1)")
    add("--latest", type=int, metavar="N", help="fit only each group's last N windows")
    add("--missing", choices=("invalid", "drop"), help="what to do with a gap (default invalid)")
    add("--columns", type=_matrix, action="append", metavar="X=A,B", help="stack into a matrix")
    add("--rows", **_NAMES, metavar="NAME,...", help="the JSON entries that have an item per row")
    add("--per-group", type=Path, metavar="FILE", help="a table of scalars, joined on --by")
    add(
        "--set",
        type=_setting,
        action="append",
        metavar="NAME=VALUE",
        help="data for every fit: a number, a list such as [1,2], true, false or text",
    )


def _fit_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("fitting").add_argument
    add(
        "--coordinates",
        type=_coordinates,
        action="extend",
        metavar="NAME=MAP",
        help="whose density to maximise: sigma=log, p=logit, ..., or `unconstrained` for all",
    )
    add("--no-prior", dest="prior", action="store_const", const=False, help="maximum likelihood")
    add("--marginalize", **_NAMES, metavar="NAME,...", help="integrate these parameters out")
    add(
        "--init",
        type=_init,
        action="append",
        metavar="NAME=VALUE",
        help="a starting value, or the folder of an earlier --out",
    )
    add("--starts", type=_starts, metavar="N", help="starts for each fit (default auto)")
    add("--seed", type=int, metavar="N", help="for the starts and for NUTS (default 0)")
    add("--tol", type=float, metavar="SD", help="distance from the mode, in sd (default 0.001)")
    add("--max-compiles", type=int, metavar="N", help="shapes of data set to compile at most")
    add("--cluster", metavar="ADDRESS", help="fit on this Ray cluster")


def _check_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("checks").add_argument
    add("--cross-check", action="store_true", help="show the NUTS median and mean by each mode")
    add("--draws", type=_count, metavar="N", help="NUTS draws for each chain (default 1000)")
    add("--chains", type=_count, metavar="N", help="NUTS chains (default 4)")
    add("--max-fits", type=_count, metavar="N", help="run NUTS on the N least normal fits only")
    add("--audit", action="store_true", help="show how far prior and coordinate move each mode")


def _output_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--out", metavar="PATH", help="a .csv, .tsv or .parquet file, or a folder that can resume")
    add("--plot", type=Path, metavar="FILE", help="draw the fits, or the cross-check if any")
    add("--traceback", action="store_true", help="show Python's traceback on an error")


def _reading_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading files")
    group.add_argument("--decimal", metavar="MARK", help="the decimal mark: . or ,")
    group.add_argument("--encoding", metavar="NAME", help="of the text, such as shift_jis")
    add = group.add_mutually_exclusive_group().add_argument
    dates: dict[str, Any] = {"dest": "dayfirst", "action": "store_const"}
    add("--dayfirst", **dates, const=True, help="01/02/2026 is 1 February")
    add("--monthfirst", **dates, const=False, help="01/02/2026 is 2 January")


def _version() -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("jaxmap")
    return "(not installed)"


def _merged(parser: argparse.ArgumentParser, flag: str, given: list[Any]) -> Any:
    """A repeated flag's pairs as a dict, or its one value that is not a pair."""
    if alone := [item for item in given if not isinstance(item, tuple)]:
        if len(given) > 1:
            parser.error(f"--{flag} {alone[0]} cannot be combined with another --{flag}")
        return alone[0]
    names = [name for name, _ in given]
    if twice := [name for name in names if names.count(name) > 1]:
        parser.error(f"--{flag} gives {twice[0]!r} more than once")
    return dict(given)


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise argparse.ArgumentTypeError(f"{text!r} has an empty name")
    return names


_NAMES: dict[str, Any] = {"type": _names, "action": "extend"}


def _pair(text: str, example: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise argparse.ArgumentTypeError(f"expected something like {example}, not {text!r}")
    return name, value


def _matrix(text: str) -> tuple[str, list[str]]:
    name, value = _pair(text, "X=mkt,smb")
    return name, _names(value)


def _setting(text: str) -> tuple[str, Any]:
    name, value = _pair(text, "tau=0.001")
    for read in (int, float, json.loads):
        with suppress(ValueError):
            return name, read(value)
    if value in ("True", "False"):
        return name, value == "True"
    if value[0] in "[0123456789+-.":
        raise argparse.ArgumentTypeError(
            f"{value!r} is not a number such as 0.001 or a list such as [1,2.5]; for text, "
            f"write {name}='\"{value}\"'"
        )
    return name, value


def _init(text: str) -> tuple[str, Any] | Path:
    return Path(text) if "=" not in text or Path(text).is_dir() else _setting(text)


def _coordinates(text: str) -> list[Any]:
    if text in ("declared", "unconstrained"):
        return [text]
    return [_pair(part, "sigma=log or unconstrained") for part in text.split(",")]


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def _starts(text: str) -> int | str:
    return text if text == "auto" else _count(text)
