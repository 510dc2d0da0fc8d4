"""The review queue: deferred and audited cases, the people who decide them, and what they show."""
