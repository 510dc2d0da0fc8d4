"""What people read: summaries, pages and progress."""
