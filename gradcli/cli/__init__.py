"""Parse flags, call the library, choose the exit status. torch loads only once a pass must run."""
