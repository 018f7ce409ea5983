"""Display of an analysis's progress on standard error: live on a terminal, otherwise one line per change."""

import time

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner

from wardstar.api.schemas import AnalysisStatus
from wardstar.client.hub_client import Client
from wardstar.outcome import Outcome
from wardstar.terminal import to_safe_text

_ROUND_REPORT_INTERVAL_SECONDS = 5


def follow_analysis(client: Client, analysis_id: str) -> Outcome:
    """Show an analysis's progress until it ends, and return its outcome. Ctrl-C does not cancel the analysis."""
    console = Console(stderr=True)
    console.print(to_safe_text(f"Analysis {analysis_id}"))
    try:
        (_show_live if console.is_terminal else _show_changes)(console, client, analysis_id)
    except KeyboardInterrupt:
        hint = f"It goes on: use `wardstar result {analysis_id}` or `wardstar cancel {analysis_id}`."
        console.print(to_safe_text(hint), soft_wrap=True)
        raise
    return client.result(analysis_id)


def _show_live(console: Console, client: Client, analysis_id: str) -> None:
    spinner = Spinner("dots")
    with Live(spinner, console=console, transient=True) as live:
        for status in client.watch(analysis_id):
            stage = f"running, round {status.rounds + 1}" if status.status == "running" else status.status
            spinner.update(text=to_safe_text(status.progress or stage))
            live.update(Group(spinner, *map(to_safe_text, _format_site_lines(status))))


def _show_changes(console: Console, client: Client, analysis_id: str) -> None:
    previous_lines: list[str] = []
    last_report_time = time.monotonic()
    for status in client.watch(analysis_id):
        lines = [*_format_site_lines(status), *filter(None, [status.progress])] if status.is_open else []
        is_report_due = time.monotonic() > last_report_time + _ROUND_REPORT_INTERVAL_SECONDS
        if lines and status.rounds and not status.progress and is_report_due:
            lines.append(f"round {status.rounds + 1}")
            last_report_time = time.monotonic()
        for line in lines:
            if line not in previous_lines:
                console.print(to_safe_text(line), soft_wrap=True)
        previous_lines = lines


def _format_site_lines(status: AnalysisStatus) -> list[str]:
    return [f"  {site.name}: {site.detail}" for site in status.sites]
