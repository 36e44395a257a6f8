"""Progress and logs, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from diffpace.report.terminal import error_console


class Display:
    """A bar on a terminal. Elsewhere, a line whenever the activity changes."""

    def __init__(self) -> None:
        self.console = error_console()

    def log(self, text: str) -> None:
        if text.strip():
            self.console.print(text.rstrip(), soft_wrap=True)

    @contextmanager
    def task(self, title: str) -> Iterator[Callable[[str, float], None]]:
        """Yields a function that takes the present activity and the fraction done."""
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        on_terminal, said = self.console.is_terminal, None
        # It is drawn seldom, since on a CPU it shares cores with the ranks that are being timed.
        bar = Progress(*columns, console=self.console, transient=True, refresh_per_second=2, redirect_stdout=False)
        task = bar.add_task(title, total=None)

        def update(activity: str, done: float) -> None:
            nonlocal said
            bar.update(task, description=f"{title}: {activity}", completed=done, total=1.0)
            if not on_terminal and activity != said:
                said = activity
                self.log(f"{title}: {activity}")

        if on_terminal:
            bar.start()
        try:
            yield update
        finally:
            if on_terminal:
                bar.stop()
