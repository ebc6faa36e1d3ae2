"""The drivers: each makes passes happen, feeds the recorder, and returns a report."""
