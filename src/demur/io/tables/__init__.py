"""One reader for every table, in files and in frames, and the writers for scored rows."""
