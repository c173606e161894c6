"""Users' folders, lists and tars, read into one `Catalog`.

Files become a `Table` (`text`, `tables`), a table becomes `Entries` (`columns`, `datasets`), and
entries from any reader, `folders` and `tars` included, become a `Catalog` (`entries`).
"""

from dali_pipes.sources.catalog import NO_LABEL, Caption, Catalog
from dali_pipes.sources.options import ListOptions, Record, Source
from dali_pipes.sources.reader import read_catalog

__all__ = ["NO_LABEL", "Caption", "Catalog", "ListOptions", "Record", "Source", "read_catalog"]
