"""Prints the nodes' reports as one line of JSON, which `xtrain check` finds in the job's log."""

import json
import sys

from .nodes import MARKER, examine_nodes

print(f"\n{MARKER}{json.dumps(examine_nodes(sys.argv[1] if sys.argv[1:] else None))}", flush=True)
