"""An analysis in the terminal: findings first, then the tables behind them, then warnings."""

from collections.abc import Sequence

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from diffpace.report.analysis_tables import plain, tables
from diffpace.traces.schema import Analysis, Finding
from diffpace.traces.units import format_time

_FINDINGS_SHOWN = 6


def print_analysis(console: Console, analysis: Analysis) -> None:
    ranks = analysis.ranks
    devices = " and ".join(sorted({rank.device.upper() for rank in ranks}))
    longest = format_time(max(rank.span_us for rank in ranks))
    console.print(Text(f"{len(ranks)} rank{'s' * (len(ranks) > 1)} on {devices}, {longest}\n", "bold"))
    print_findings(console, analysis.findings, _FINDINGS_SHOWN)
    for title, table, note in tables(analysis):
        console.print(Text(f"\n{title}", "bold"))
        console.print(table)
        if note:
            console.print(plain(note, "dim"))
    if analysis.warnings:
        console.print()
    for warning in analysis.warnings:
        console.print(Text.assemble(("warning: ", "yellow"), plain(warning)))


def print_findings(console: Console, findings: Sequence[Finding], limit: int) -> None:
    """The first few findings, each with its evidence and what to try."""
    if not findings:
        console.print(Text("Nothing stands out."))
    for number, finding in enumerate(findings[:limit], 1):
        saving = f": up to {format_time(finding.saving_us)} to save"
        console.print(Text.assemble(f"{number}. ", plain(finding.title, "bold"), saving))
        console.print(Padding(plain(finding.evidence), (0, 0, 0, 3), expand=False))
        console.print(Padding(plain(finding.advice, "cyan"), (0, 0, 0, 3), expand=False))
    if len(findings) > limit:
        console.print(Text(f"   and {len(findings) - limit} smaller", "dim"))
