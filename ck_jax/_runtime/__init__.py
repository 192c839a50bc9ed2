"""From a plan to a running kernel: code objects, their cache, and the custom call's encoding."""

import sys
from pathlib import Path

# After `pip install .`, Python still imports the checkout from inside it. Only the installed copy
# has the native library, so the search for that goes on there.
__path__ += [str(Path(entry, "ck_jax", "_runtime")) for entry in sys.path]
