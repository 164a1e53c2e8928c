"""Joins the ES modules of `web/client/` into the one module that is served as `/gazeserve.js`.

The modules share one scope there, so their top-level names must be unique, and an import cannot rename.
"""

import re
from graphlib import TopologicalSorter
from pathlib import Path

HEADER = """\
// The browser client of gazeserve. gazeserve.d.ts declares and documents its exports.
//
// It is one file without imports, so that it can be loaded from one URL or copied. `Service` and `DwellSelector` also
// run in Node.js, so nothing may need a browser global at import time.

/** @import * as api from "./gazeserve.js" */
"""

_IMPORT_PATTERN = re.compile(r'^import \{\s*\w+(?:,\s*\w+)*,?\s*\} from "\./(.+)";\n+', re.MULTILINE)
_TYPE_IMPORT_PATTERN = re.compile(r"^/\*\* @import .+ \*/\n+", re.MULTILINE)
_EXPORT_KEYWORD_PATTERN = re.compile(r"^export (?!\{)", re.MULTILINE)  # only index.js has an export list


def join_modules(directory: Path) -> str:
    """Return the modules in `directory` as one, in dependency order, with only the exports of `index.js`."""
    sources = {path.name: path.read_text(encoding="utf-8") for path in sorted(directory.glob("*.js"))}
    dependencies = {name: _IMPORT_PATTERN.findall(source) for name, source in sources.items()}
    module_names = TopologicalSorter(dependencies).static_order()
    joined_source = "".join(f"\n// ---- {name} ----\n{sources[name]}" for name in module_names)
    for pattern in (_IMPORT_PATTERN, _TYPE_IMPORT_PATTERN, _EXPORT_KEYWORD_PATTERN):
        joined_source = pattern.sub("", joined_source)
    return HEADER + joined_source
