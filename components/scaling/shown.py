"""How a result shows itself in Python: a short repr, a data frame, a figure, and all three in a notebook."""

import base64
from abc import abstractmethod
from html import escape
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.chart import Chart

if TYPE_CHECKING:
    import pandas as pd

    from rlscale.components.scaling.plots import Picture

_LONGEST_REPR = 600
_MOST_ROWS_DISPLAYED = 20


class Shown(BaseModel):
    @abstractmethod
    def headline(self) -> str:
        """Give the answer in a few sentences."""

    @abstractmethod
    def rows(self) -> list[dict[str, Any]]:
        """Give the main figures as rows of plain values."""

    @abstractmethod
    def chart(self) -> Chart | None:
        """Describe the main chart, if there is anything to draw."""

    def to_frame(self) -> "pd.DataFrame":
        """Return the main figures as a pandas data frame."""
        import pandas as pd

        return pd.DataFrame(self.rows())

    def plot(self) -> "Picture":
        """Return the main chart as a Matplotlib figure."""
        from rlscale.components.scaling.plots import figure_of

        if (chart := self.chart()) is None:
            raise UserError("This result has nothing to draw. `to_frame()` gives its figures.")
        return figure_of(chart)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {shorten(self.headline(), _LONGEST_REPR, placeholder=' ...')}>"

    def __str__(self) -> str:
        return self.headline()

    def _repr_html_(self) -> str:
        # These classes keep a notebook from reading the text between two prices as a formula.
        parts = ['<div class="tex2jax_ignore mathjax_ignore">', f"<p>{escape(self.headline())}</p>"]
        if self.chart():
            image = base64.b64encode(self.plot().as_bytes("svg")).decode()
            parts.append(f'<img alt="The main chart" src="data:image/svg+xml;base64,{image}">')
        parts.append(self.to_frame().to_html(index=False, na_rep="", max_rows=_MOST_ROWS_DISPLAYED))
        return "".join([*parts, "</div>"])
