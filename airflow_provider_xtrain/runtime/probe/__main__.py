"""Prints the nodes' reports as one line of JSON, which `xtrain check` finds in the job's log."""

import json
import sys

from .nodes import MARKER, examine_nodes

uri = sys.argv[1] if len(sys.argv) > 1 else None
reports = examine_nodes(uri)
print(f"\n{MARKER}{json.dumps(reports)}", flush=True)
