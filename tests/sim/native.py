"""The simulated GPU's C functions. Importing this loads them, which must happen before torch is imported."""

import ctypes
import sys
from ctypes import c_bool, c_char_p, c_double, c_int, c_size_t, c_void_p

from tests.sim.build import libraries

assert "torch" not in sys.modules, "the simulated GPU must be installed before torch is imported"
_backend = ctypes.CDLL(str(libraries() / "backend.so"))
_cufile = ctypes.CDLL(str(libraries() / "libcufile.so.0"))
ctypes.CDLL(str(libraries() / "libnvidia-ml.so.1"))  # Libraries that ask for these by name now get them.
DEVICES, STREAMS_EACH = 2, 33


def _bind(name, result=None, *arguments, library=_backend):
    function = getattr(library, f"sim_{name}", None)
    if function is not None:
        function.restype, function.argtypes = result, arguments
    return function


seed = _bind("seed", None, c_int, c_double)
take_faults = _bind("take_faults", c_char_p)
device_synchronizations = _bind("device_synchronizations", c_size_t)
synchronize_device = _bind("synchronize_device", None, c_int)
current_device = _bind("current_device", c_int)
set_device = _bind("set_device", None, c_int)

new_stream = _bind("new_stream", c_int, c_int)
current_stream = _bind("current_stream", c_int, c_int)
set_stream = _bind("set_stream", None, c_int)
synchronize_stream = _bind("synchronize_stream", None, c_int)
new_event = _bind("new_event", c_void_p)
delete_event = _bind("delete_event", None, c_void_p)
record = _bind("record", None, c_void_p, c_int)
wait = _bind("wait", None, c_int, c_void_p)
query = _bind("query", c_bool, c_void_p)
synchronize = _bind("synchronize", None, c_void_p)
seconds = _bind("seconds", c_double, c_void_p)

resize = _bind("resize", c_bool, c_void_p, c_size_t)
forbid_access = _bind("forbid_access", None, c_void_p, c_char_p)
allow_access = _bind("allow_access", None, c_void_p)
empty_cache = _bind("empty_cache")
set_expandable = _bind("set_expandable", None, c_bool)
set_allowed = _bind("set_allowed", None, c_int, c_size_t)
statistics = _bind("statistics", None, c_int, c_void_p)
reset_peaks = _bind("reset_peaks", None, c_int)
register = _bind("register", c_int, c_void_p, c_size_t)
unregister = _bind("unregister", c_int, c_void_p)
set_most_pinned = _bind("set_most_pinned", None, c_size_t)
pinned_bytes = _bind("pinned_bytes", c_size_t)
cufile_bytes = _bind("cufile_bytes", c_size_t, library=_cufile)
close_cufile = _cufile.cuFileDriverClose
