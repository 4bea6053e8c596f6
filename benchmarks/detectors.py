"""Count the secrets that the detectors find in a corpus, and time them on one core, for docs/secrets.md.

    python benchmarks/detectors.py CORPUS...

The first pass includes compiling the patterns and building their automaton. The second is the rate on a large corpus.
"""

import sys
import time
from collections import Counter
from pathlib import Path

from parapo.allowlist import read_allow_texts
from parapo.sensitive.detection import find_secrets


def main(paths):
    """Print the rate and the counts by kind of two passes over the texts in `paths`."""
    texts = read_allow_texts(paths)
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    for name in ("first", "second"):
        start_time = time.process_time()
        counts = Counter(secret.kind for text in texts for secret in find_secrets(text))
        rate = megabytes / (time.process_time() - start_time)
        print(f"{name} pass: {megabytes:.1f} MB at {rate:.0f} MB/s, {dict(counts)}")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
