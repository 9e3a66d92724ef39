"""Python runs this first in each process that a test starts, our servers' and other libraries' own children included.

Most of them import torch, Prefect or MLflow, do a little and end. Looking for garbage took a third of that time.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
