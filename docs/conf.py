"""Build with ``sphinx-build -W docs OUT``. Nothing is fetched."""

import simvi_mo

project, author, release = "simvi_mo", "The simvi_mo developers", simvi_mo.__version__
html_title = f"{project} {release}"
html_theme = "furo"
html_show_copyright = False
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "literal"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_ivar = True
napoleon_custom_sections = ["Returns"]  # prose, not a list of types


def _mend_links(app, *arguments):
    """Links are written for the repository, where tutorials/ lies beside docs/. In the manual it lies inside."""
    text = arguments[-1]
    text[0] = text[0].replace("](../tutorials/", "](/tutorials/").replace("](../docs/", "](/")


def setup(app):
    app.connect("source-read", _mend_links)
    app.connect("include-read", _mend_links)
