"""The performance page's plots. They are drawn only for it, so only it needs Matplotlib."""

from collections.abc import Callable
from typing import Any

from support.page import PAGE, section


def record(description: str, draw: Callable[..., None], panels: int = 1) -> None:
    """`draw` gets the axes of each panel."""
    if not section.is_recorded:
        return
    import matplotlib
    from matplotlib.figure import Figure

    # The same figures then give the same file.
    style: Any = {"svg.hashsalt": "", "svg.fonttype": "none", "font.family": "sans-serif"}
    style |= {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
    with matplotlib.rc_context(style):
        figure = Figure((8, 2.8), layout="constrained")
        draw(*figure.subplots(1, panels, squeeze=False)[0])
        image = f"images/{section.name}.svg"
        figure.savefig(PAGE.parent / image, metadata={"Date": None, "Creator": None})
    section.add(f"![{description}]({image})")
