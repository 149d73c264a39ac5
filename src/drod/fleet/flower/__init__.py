"""Flower as the transport. No other part of drod imports it.

The server runs Flower's SuperLink. Both sides call it through Flower's own HTTP clients, from the process
that holds the model. Flower's SuperNode and SuperExec are not used: they start a new process for each
message, and run whatever code the server sends. These clients are internal to Flower, hence the tight pin.
"""

import os

OFFLINE_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_TRACING_ENABLED": "0",
}

# Flower reads these when it is imported.
os.environ.update(OFFLINE_ENVIRONMENT)
