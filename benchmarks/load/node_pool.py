"""Run several nodes as threads of one process: node_pool.py NICENESS NODE_DIRECTORY..."""

import os
import sys
import threading
from pathlib import Path

from wardstar_cli.serving import configure_service
from wardstar_node.node import Node
from wardstar_node.runtime.agent import Agent

os.nice(int(sys.argv[1]))
# A longer switch interval reduces GIL contention among hundreds of threads.
sys.setswitchinterval(0.05)
configure_service()
for node_directory in sys.argv[2:]:
    threading.Thread(target=Agent(Node(Path(node_directory))).serve, daemon=True).start()
threading.Event().wait()
