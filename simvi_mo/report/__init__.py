"""One offline HTML file that says whether a fit can be trusted, and shows what it found."""

from simvi_mo.report.page import write

__all__ = ["write"]
