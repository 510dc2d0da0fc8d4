"""`demur bench`: load on a server, and what it withstood."""
