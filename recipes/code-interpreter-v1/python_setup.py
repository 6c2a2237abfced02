"""Runs in each Python kernel, and gives its results the forms that E2B's packages expect."""

import json
import os
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython

# A template's hook writes the sandbox's variables here, since its kernel has started without them.
SANDBOX_VARIABLES = Path("/tmp/.variables")


def chart_of(figure: Any) -> Any:
    from e2b_charts import chart_figure_to_chart

    chart = chart_figure_to_chart(figure)
    return chart and json.loads(json.dumps(chart.model_dump(), default=plain))


def data_of(frame: Any) -> Any:
    table = json.loads(frame.to_json(orient="split", date_format="iso", default_handler=str))
    return {str(name): [row[at] for row in table["data"]] for at, name in enumerate(table["columns"])}


def plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else getattr(value, "value", str(value))


shell = get_ipython()
shell.colors = "nocolor"
bundles = shell.display_formatter.mimebundle_formatter
bundles.for_type_by_name("matplotlib.figure", "Figure", lambda it: {"e2b/chart": chart_of(it)})
bundles.for_type_by_name("pandas", "DataFrame", lambda it: {"e2b/data": data_of(it)})

# What the last call's variables have replaced, and the sandbox's variables as they were last read.
replaced: dict[str, str | None] = {}
known: set[bytes] = set()


def use_variables(as_json: str) -> None:
    """A call's own variables last until the next call."""
    for key, value in replaced.items():
        os.environ.pop(key, None) if value is None else os.environ.update({key: value})
    replaced.clear()
    if SANDBOX_VARIABLES.exists():
        fresh = set(SANDBOX_VARIABLES.read_bytes().split(b"\0")) - known - {b""}
        known.update(fresh)
        os.environb.update(entry.split(b"=", 1) for entry in fresh)
    for key, value in json.loads(as_json).items():
        replaced[key] = os.environ.get(key)
        os.environ[key] = value
