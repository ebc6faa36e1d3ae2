"""The plain data of a report: save it, load it, compare two. Nothing here imports torch."""
