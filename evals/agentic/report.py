"""Runs side by side: as tables in the terminal, and as one page that needs no other file."""

import sys
from collections.abc import Sequence
from pathlib import Path

import jinja2
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from . import journal, runs
from .runs import Run

TITLES = {"replay": "Agent replay", "bfcl": "BFCL v4, single turn"}


def show(compared: Sequence[Run]) -> None:
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    for rows in filter(None, (runs.subsets(compared), runs.headline(compared))):
        table = Table("", box=box.SIMPLE_HEAD)
        for run in compared:
            table.add_column(Text(run.name), justify="right", overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))
        console.print(table)


def write(compared: Sequence[Run], path: Path) -> None:
    from . import plots  # Matplotlib is slow to import

    settings = [run.summary["settings"] for run in compared]
    names = dict.fromkeys(name for each in settings for name in each if name != "subsets")
    work = [{name: each.get(name) for name in ("data", "turns", "subsets", "force_lengths")} for each in settings]
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True).render(
        title=TITLES[compared[0].kind],
        runs=compared,
        same_work=all(each == work[0] for each in work),
        headline=runs.headline(compared),
        subsets=runs.subsets(compared),
        percentiles=runs.percentiles(compared),
        settings=[[name, *(each.get(name, "") for each in settings)] for name in names],
        plots=plots.draw(compared),
    )
    journal.write_whole(path, page)
