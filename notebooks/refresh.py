"""Run notebooks and store what they show: `python notebooks/refresh.py NOTEBOOK...`.

Progress messages are left out, since they name this machine's folders.
"""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def is_progress(output: nbformat.NotebookNode) -> bool:
    """jaxemb reports through rich, which a notebook shows as preformatted text or as a widget."""
    if "IProgress not found" in output.get("text", ""):  # tqdm, where ipywidgets is missing
        return True
    shown = output.get("data", {})
    is_widget = "application/vnd.jupyter.widget-view+json" in shown
    is_text = shown.get("text/html", "").startswith("<pre")
    return output.output_type == "display_data" and (is_text or is_widget)


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, record_timing=False, store_widget_state=False)
    client.execute(cwd=path.parent)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not is_progress(output)]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        refresh(Path(name))
