"""What `capture` observes and `diagnose` reads: plain records that hold no tensor."""
