"""What a study writes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fxpils as fx
from benchmarks.measure import table_lines
from fxpils.paths import replacing


@dataclass
class Page:
    """A table and a figure."""

    title: str
    notes: str
    rows: list[dict[str, Any]]
    curves: dict[str, Any]
    xlabel: str
    ylabel: str = "error in %"
    logx: bool = True

    def write(self, folder: Path, name: str) -> str:
        """Write NAME.md and NAME.png, and return the text."""
        table = "\n".join(table_lines(self.rows))
        text = f"## {self.title}\n\n{self.notes}\n\n{table}\n\n![{self.title}]({name}.png)\n"
        with replacing(folder / f"{name}.png") as path:
            fx.plot_curves(path, self.curves, self.xlabel, self.ylabel, logx=self.logx)
        with replacing(folder / f"{name}.md") as path:
            path.write_text(text, encoding="utf-8")
        return text
