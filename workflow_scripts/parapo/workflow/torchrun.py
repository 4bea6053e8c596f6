"""torchrun without the log lines and the traceback that it prints after a worker has reported its own error."""

import logging
import sys

from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main

if __name__ == "__main__":
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").disabled = True
    try:
        main()
    except ChildFailedError as error:
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and failure.signal_name() != "SIGTERM":
                sys.exit(f"Error: Rank {rank} received {failure.signal_name()}. SIGKILL may indicate a lack of memory.")
        sys.exit(1)
