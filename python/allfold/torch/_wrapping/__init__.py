"""Backends such as "allfold_nccl", in which an *inner* backend of torch's moves the data, and allfold
checks the calls and reaches the verdicts. `docs/internals/wrapping.md` has the design.

| Module | Its job |
|---|---|
| `wrapper` | What all wrapped groups share: posting a call's signature, launching it, and ending the group |
| `on_stream`, `on_host` | The rest, for a backend whose `wait` only orders a stream, or holds the host |
| `calls` | An open call, and torch's handle for it |
| `handshake` | Compares a send with its receive |
| `inner`, `forming` | Creating and aborting the inner backend, and doing that under a deadline |
| `monitor` | The threads that follow the devices and react to verdicts |
| `graphs` | Follows the replays of captured calls |
"""
