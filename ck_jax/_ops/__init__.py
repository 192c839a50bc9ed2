"""The public ops: each checks its arguments, traces the user's functions and binds a primitive."""
