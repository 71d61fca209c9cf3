"""Render a template to one self-contained HTML file."""

import base64
import hashlib
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup, escape

from tipray.core.errors import TiprayError
from tipray.core.version import __version__
from tipray.filesystem.location import Location, PathLike

GENERATOR_TAG = '<meta name="generator" content="tipray'
_JSON_OPTIONS: dict[str, Any] = {"ensure_ascii": False, "separators": (",", ":")}


@dataclass(frozen=True, repr=False)
class Report:
    """An HTML page. A notebook shows it in a frame.

    Attributes
    ----------
    html
        The page.
    path
        The file that it was written to, or None.
    counts
        The number of cards in each gallery.
    """

    html: str
    path: str | None
    counts: dict[str, int]

    def __repr__(self) -> str:
        return f"Report({self.path or 'not saved'}, {len(self.html.encode()) / 1e6:.1f} MB)"

    def _repr_html_(self) -> str:
        return f'<iframe srcdoc="{escape(self.html)}" width="100%" height="760"></iframe>'


def check_report_file(out: PathLike) -> Location:
    """Return the location of `out`, unless writing there would replace anything but a report."""
    target = Location.parse(out)
    if target.is_directory():
        raise TiprayError(f"the report needs the name of an HTML file, but {target} is a directory")
    if target.is_file():
        with target.open() as file:
            if GENERATOR_TAG.encode() not in file.read(1000):
                raise TiprayError(f"{target} exists and is not a tipray report: choose a new file")
    return target


def write_page(
    template_name: str,
    script_names: Sequence[str],
    target: Location | None,
    counts: dict[str, int],
    **context: Any,
) -> Report:
    """Render a template with the style sheet and `script_names` inline, and write `target`."""
    script = "".join(map(_read_asset, script_names))
    template = get_template_environment().get_template(template_name)
    html = template.render(
        **context,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=Markup(_read_asset("report.css")),
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC by tipray {__version__}",
    )
    if target:
        target.write_bytes(html.encode())
    return Report(html, str(target) if target else None, counts)


def measure_json_bytes(value: Any) -> int:
    """Return the size of `value` as JSON in a page."""
    return len(htmlsafe_json_dumps(value, **_JSON_OPTIONS).encode())


def format_run_argument(location: Location | None) -> str:
    """Return a shell word for a run: relative where that is shorter, and never an option."""
    if location is None:
        return "RUN"
    relative = os.path.relpath(location.path)
    is_below = location.is_local and not relative.startswith(("..", "-"))
    return shlex.quote(relative if is_below else str(location))


def _read_asset(name: str) -> str:
    return files("tipray.report").joinpath("templates", name).read_text("utf-8")


@cache
def get_template_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("tipray.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = _JSON_OPTIONS
    environment.filters.update(count="{:,.0f}".format, percent=_format_percent)
    return environment


def _format_percent(fraction: float, digits: int = 1) -> str:
    return f"{fraction:.{digits}%}"
