"""When a test gives up waiting.

These limits only end a hang. They are far above what any step needs, so that no test fails because
the machine is slow or shared.
"""

from datetime import timedelta

CALL_TIMEOUT_S = 120
CALL_TIMEOUT = timedelta(seconds=CALL_TIMEOUT_S)
# Longer than a call's, whose error says more about a hang than a killed rank does.
JOB_TIMEOUT_S = 300
