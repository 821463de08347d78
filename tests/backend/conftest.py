import os

# Where a test makes a real Gloo group.
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
