"""Draws the manual's plot from the benchmark's tables in performance.md. Needs matplotlib."""

import pathlib
import re

DOCS = pathlib.Path(__file__).parent
PANELS = "H100, bfloat16 (compiled, not run)", "CPU, float32"
LINES = {
    "native JAX, checkpointed": "#78909c",
    "hlocall": "#e65100",
    "hlocall, checkpointed()": "#1565c0",
}


def tables():
    """For each panel, rows of a length and then the MiB of each line."""
    section = (
        (DOCS / "performance.md")
        .read_text(encoding="utf-8")
        .split("## Long sequences")[1]
        .split("\n## ")[0]
    )
    return [
        [list(map(int, re.findall(r"\d+", row.replace(",", "")))) for row in table.splitlines()]
        for table in re.findall(r"(?:^\| \d.*\n)+", section, re.MULTILINE)
    ]


if __name__ == "__main__":
    import matplotlib.pyplot as plt

    plt.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "hlocall", "font.family": "sans-serif"}
    )
    figure, panels = plt.subplots(1, 2, figsize=(8.5, 3.6), sharey=True, layout="constrained")
    for panel, title, rows in zip(panels, PANELS, tables(), strict=True):
        tokens, *columns = zip(*rows, strict=True)
        for (label, color), column in zip(LINES.items(), columns, strict=True):
            panel.loglog(tokens, column, "o-", color=color, label=label, markersize=4)
        panel.set(
            title=title,
            xlabel="tokens in the sequence",
            xticks=tokens,
            xticklabels=[f"{n:,}" for n in tokens],
        )
        panel.minorticks_off()
        panel.grid(axis="y", color="#eceff1")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("temporary memory of the gradient (MiB)")
    panels[0].yaxis.set_major_formatter("{x:,.0f}")
    panels[0].legend(frameon=False)
    figure.savefig(
        DOCS / "images" / "memory.svg", metadata={"Date": None, "Description": str(tables())}
    )
