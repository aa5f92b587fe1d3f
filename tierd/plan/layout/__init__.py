"""Layout: an offset for each buffer, so that buffers that live at the same time never share a byte."""

from tierd.plan.layout.buffers import Buffer, footprint_bytes, peak_load_bytes
from tierd.plan.layout.check import check_layout
from tierd.plan.layout.search import SEARCH_SECONDS, lay_out

__all__ = ["SEARCH_SECONDS", "Buffer", "check_layout", "footprint_bytes", "lay_out", "peak_load_bytes"]
