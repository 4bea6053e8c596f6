"""Reduce garbage collection in each interpreter that the tests start. It takes a fifth of an import of torch."""

import atexit
import gc

gc.set_threshold(50_000, 20, 100)
atexit.register(gc.freeze)
