"""The process that ships a host's rings, and watches its ranks from outside."""
