"""What a study writes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxpils.output.pictures import plot_curves
from fxpils.storage import replacing


@dataclass
class Page:
    """A table, whose first row is its header, and a figure."""

    title: str
    notes: str
    rows: list[list[Any]]
    curves: dict[str, Any]
    xlabel: str
    ylabel: str = "error in %"
    logx: bool = True

    def write(self, folder: Path, name: str) -> str:
        """Write NAME.md and NAME.png, and return the text."""
        header, *body = self.rows
        rows = [header, ["---"] * len(header), *body]
        table = "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
        text = f"## {self.title}\n\n{self.notes}\n\n{table}\n\n![{self.title}]({name}.png)\n"
        with replacing(folder / f"{name}.png") as path:
            plot_curves(path, self.curves, self.xlabel, self.ylabel, logx=self.logx)
        with replacing(folder / f"{name}.md") as path:
            path.write_text(text, encoding="utf-8")
        return text
