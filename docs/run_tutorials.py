"""Turn each tutorial into a notebook and execute it, for myst-nb to render.

The sources lie outside docs/, as plain Markdown. Each ``tutorials/NAME.tutorial`` here holds the path of one.
"""

import logging
import os
import re
import shlex
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from uuid import uuid4

from docutils import nodes
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient
from nbformat import NotebookNode, v4
from sphinx.addnodes import download_reference

HERE = Path(__file__).parent
FENCE = re.compile(r"^```(python|bash)\n(.*?)\n```$", re.MULTILINE | re.DOTALL)
LAST_LINE_PLOTS = re.compile(r"^smo\.pl\..*\)\Z", re.MULTILINE)


def as_notebook(text: str) -> NotebookNode:
    """Make a cell of each python or bash fence, and of the prose between them."""
    parts, cells = FENCE.split(text), []
    for prose, language, code in zip(parts[::3], [*parts[1::3], None], [*parts[2::3], None], strict=True):
        if prose.strip():
            cells.append(v4.new_markdown_cell(prose.strip()))
        if language == "python":
            # Without the semicolon, a returned figure is shown twice.
            cells.append(v4.new_code_cell(LAST_LINE_PLOTS.sub(r"\g<0>;", code)))
        elif language == "bash":
            cells.append(v4.new_code_cell(f"%%bash\n{code}"))
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})


@cache
def shared_kernel() -> AsyncKernelManager:
    """One serves all tutorials, as importing the libraries takes about as long as running one."""
    sockets = {} if os.name == "nt" else {"transport": "ipc", "ip": f"{gettempdir()}/simvi-mo-{uuid4().hex}"}
    return AsyncKernelManager(kernel_name="python3", **sockets)


def prepare_kernel(shell, folder: str) -> None:
    """Runs in the kernel, before each tutorial."""
    import pandas as pd

    os.chdir(folder)
    pd.set_option("display.float_format", "{:.3g}".format)
    shell.register_magic_function(_run_commands, "cell", "bash")
    shell.reset(new_session=False)


def _run_commands(options: str, cell: str) -> None:
    """Stand in for bash, so that a command does not import the libraries again."""
    from simvi_mo.cli import main

    for line in cell.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program != "simvi-mo" or main([*arguments, "--traceback"]):
            raise RuntimeError(f"{line!r} failed, or is no simvi-mo command.")


def execute(notebook: NotebookNode) -> None:
    """Run it in an empty folder and namespace. The first error is raised, and stops the build."""
    with TemporaryDirectory() as name:
        folder, kernel = os.path.realpath(name), shared_kernel()
        before = f"import sys; sys.path.append({str(HERE)!r})\n"
        before += f"import {__name__}; {__name__}.prepare_kernel(get_ipython(), {folder!r})"
        after = f"import os; os.chdir({str(HERE)!r})"
        notebook.cells = [v4.new_code_cell(before), *notebook.cells, v4.new_code_cell(after)]
        client = NotebookClient(
            notebook, km=kernel, record_timing=False, coalesce_streams=True, store_widget_state=False
        )
        try:
            client.execute()
        finally:
            if client.kc:
                client.kc.stop_channels()
    notebook.cells = notebook.cells[1:-1]
    for count, cell in enumerate((cell for cell in notebook.cells if cell.cell_type == "code"), 1):
        cell.execution_count, cell.outputs = count, [output for output in cell.outputs if not _is_progress(output)]
        for output in cell.outputs:
            if output.output_type == "stream":
                output.text = output.text.replace(folder, ".")
            elif output.output_type == "execute_result":
                output.execution_count = count


def _is_progress(output: NotebookNode) -> bool:
    return output.get("name") == "stderr" or "application/vnd.jupyter.widget-view+json" in output.get("data", {})


def read(text: str) -> NotebookNode:
    notebook = as_notebook(text)
    execute(notebook)
    return notebook


def _include_source(app, name, text):
    if app.env.doc2path(name).suffix == ".tutorial":
        source = HERE / "tutorials" / text[0].strip()
        app.env.note_dependency(source)
        text[0] = source.read_text("utf-8")


def _offer_download(app, doctree):
    """Added to the page alone, so that the notebook does not link to itself."""
    name = app.env.docname
    if app.env.doc2path(name).suffix == ".tutorial":
        notebook = Path(app.env.mystnb_config.output_folder, f"{name}.ipynb")
        target = "/" + Path(os.path.relpath(notebook, app.srcdir)).as_posix()
        link = download_reference("", "", nodes.inline(text="Download as a notebook"), reftarget=target)
        doctree.next_node(nodes.section).insert(1, nodes.paragraph("", "", link))


def _stop_kernel(app, error):
    if shared_kernel().has_kernel:
        run_sync(shared_kernel().shutdown_kernel)(now=True)


def setup(app):
    logging.getLogger("traitlets").setLevel(logging.WARNING)
    app.connect("source-read", _include_source, priority=400)  # before conf.py mends the links
    app.connect("doctree-read", _offer_download, priority=400)  # before Sphinx collects the downloads
    app.connect("build-finished", _stop_kernel)
