"""What observers record and `diagnose` reads: plain data that holds no tensor."""
