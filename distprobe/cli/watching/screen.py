"""`watch` for a terminal: a panel that is redrawn in place, with findings scrolling above it."""

import time
from pathlib import Path

from rich.console import RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from distprobe.analysis.diagnose import Finding
from distprobe.analysis.follow import Look
from distprobe.cli.diagnose_text import headline, no_findings, style_of
from distprobe.cli.output import WIDTH, console, printable
from distprobe.cli.sparkline import sparkline
from distprobe.cli.watching.lines import Lines
from distprobe.cli.watching.progress import Curve, Progress, rank_states
from distprobe.format.wording import count

_MOST_FINDINGS = 6
# The columns that the frame, the label and a curve's value take.
_BESIDE_BARS = 40


def _text(line: str, style: str = "") -> Text:
    return Text(printable(line), style)


def _ago(moment: float) -> str:
    seconds = max(0, time.time() - moment)
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"


def _step(look: Look, progress: Progress) -> Text:
    line = _text("none yet" if look.step is None else f"{look.step:,}", "bold")
    facts = [f"attempt {look.attempt}"] if look.attempt else []
    if (pace := progress.steps_per_second) and look.is_live:
        facts.append(f"{pace:.3g} steps/s" if pace >= 1 else f"{1 / pace:.3g} s a step")
    if look.heard:
        facts.append(f"last written {_ago(look.heard)} ago")
    return Text.assemble(line, (f"   {', '.join(facts)}", "dim"))


def _curve(curve: Curve, width: int) -> Text:
    if curve.step is None:
        return _text("none captured", "dim")
    bars = sparkline(curve.peaks(max(8, width - _BESIDE_BARS)))
    where = f" at {curve.step:,}".ljust(22 - len(str(curve)))
    line = Text.assemble((str(curve), "bold"), (where, "dim"), " ", (bars, "cyan"))
    line.highlight_regex("!|^nan|^inf", "bold red")
    return line


def _findings(look: Look) -> list[Text]:
    findings = look.diagnosis.findings
    lines = [_text(f"{f.severity} {headline(f)}", style_of(f)) for f in findings[:_MOST_FINDINGS]]
    if len(findings) > _MOST_FINDINGS:
        lines.append(_text(f"and {len(findings) - _MOST_FINDINGS} more"))
    if not findings:
        reading = look.diagnosis.provisional
        lines.append(_text("none in the latest steps" if reading else no_findings(look.diagnosis)))
    if skipped := look.diagnosis.skipped:
        lines.append(_text(f"{count(len(skipped), 'rule')} skipped; diagnose says why", "dim"))
    return lines


class Screen(Lines):
    """Notes and findings are printed as `Lines` does, and the panel stands in for its progress."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title
        self._rows: list[tuple[str, Text]] = []
        self._latest: tuple[Look, Progress] | None = None
        self._console = console()
        self._console.soft_wrap = False
        self._live: Live | None = None

    def _draw(self) -> RenderableType:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim", width=9, no_wrap=True)
        table.add_column(overflow="fold")
        if self._latest:
            table.add_row("step", _step(*self._latest))
        for label, text in self._rows:
            table.add_row(label, text)
        return Panel(table, title=_text(self._title, "bold"), title_align="left", width=self._width)

    @property
    def _width(self) -> int:
        return min(WIDTH, self._console.width)

    def progress(self, look: Look, progress: Progress) -> None:
        ranks = [_text(text, "bold red" if bad else "green") for text, bad in rank_states(look)]
        groups = {
            "loss": [_curve(progress.loss, self._width)],
            "grad norm": [_curve(progress.grad_norm, self._width)],
            "ranks": ranks or [_text("none has joined", "dim")],
            "findings": _findings(look),
        }
        self._rows = [
            ("" if n else label, text)
            for label, own in groups.items()
            for n, text in enumerate(own)
        ]
        self._latest = look, progress
        if self._live is None:
            self._live = Live(
                console=self._console, get_renderable=self._draw, refresh_per_second=1
            )
            self._live.start()
        self._live.refresh()

    def finding(self, finding: Finding, root: Path) -> None:
        # With the panel taken down, the terminal wraps long lines, and a command can be copied.
        if self._live:
            self._live.transient = True
        self.close()
        super().finding(finding, root)

    def close(self) -> None:
        if self._live:
            self._live.stop()
        self._live = None
