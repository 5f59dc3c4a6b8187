"""Build with ``sphinx-build -W docs OUT``, which also runs the tutorials. Nothing is fetched."""

import re
import sys
from pathlib import Path

import simvi_mo

sys.path.insert(0, str(Path(__file__).parent))

project, author, release = "simvi_mo", "The simvi_mo developers", simvi_mo.__version__
html_title = f"{project} {release}"
html_theme = "furo"
html_static_path, html_css_files = ["tutorials/cells.css"], ["cells.css"]
html_show_copyright = html_copy_source = False
extensions = ["myst_nb", "run_tutorials", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx-mathjax-offline"]
exclude_patterns = ["_build", "jupyter_execute"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_custom_formats = {".tutorial": "run_tutorials.read"}
nb_execution_mode = "off"  # the reader has run them
default_role = "literal"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_ivar = True
napoleon_custom_sections = ["Returns"]  # prose, not a list of types


def _mend_links(app, name, text):
    """Links are written for the repository, where tutorials/ lies beside docs/. In the manual it lies inside."""
    folder = r"(?:\.\./tutorials/)?" if name.startswith("tutorials/") else r"(?:\.\./)?tutorials/"
    text[0] = re.sub(rf"\]\({folder}([\w-]+)\.md", r"](/tutorials/\1.tutorial", text[0]).replace("](../docs/", "](/")


def setup(app):
    app.connect("source-read", _mend_links)
