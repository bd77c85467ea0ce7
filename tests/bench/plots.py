"""The performance page's plots. They are drawn only for it, so only it needs Matplotlib."""

from collections.abc import Callable
from typing import Any

from support.page import PAGE, section


def save(name: str, draw: Callable[..., None], panels: int = 1) -> None:
    """Into the manual's images. `draw` gets the axes of each panel."""
    import matplotlib
    from matplotlib.figure import Figure

    # The same figures then give the same file.
    style: Any = {"svg.hashsalt": "", "svg.fonttype": "none", "font.family": "sans-serif"}
    style |= {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
    with matplotlib.rc_context(style):
        figure = Figure((8, 2.8), layout="constrained")
        draw(*figure.subplots(1, panels, squeeze=False)[0])
        figure.savefig(PAGE.parent / f"images/{name}.svg", metadata={"Date": None, "Creator": None})


def record(description: str, draw: Callable[..., None], panels: int = 1) -> None:
    if section.is_recorded:
        save(section.name, draw, panels)
        section.add(f"![{description}](images/{section.name}.svg)")
