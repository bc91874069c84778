"""python -m tutti_torch runs ucc_info on the library in this package."""

from ._tools import run

run("ucc_info")
