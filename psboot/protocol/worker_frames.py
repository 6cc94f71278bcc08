"""The frames between an agent and an Executor's worker."""

import struct

# The number of a call, and the length of the pickle that follows.
HEADER = struct.Struct("!qQ")
# In the place of a call's number: something for the worker to keep, which it does not answer.
IMPORT_PATH, FUNCTION = -1, -2
# In the place of a call's number, from the worker: it will exit after its next result.
LEAVING = -3
