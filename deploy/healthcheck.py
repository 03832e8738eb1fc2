"""Container health check: exits with status 1 unless the local gateway is ready."""

import os
import sys
from http.client import HTTPConnection

gateway = HTTPConnection("127.0.0.1", int(os.environ.get("MEANFLOW_PORT", 8000)), timeout=5)
gateway.request("GET", "/health/ready")
sys.exit(gateway.getresponse().status != 200)
