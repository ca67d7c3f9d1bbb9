"""The server: it stores what agents send, judges it, and answers people and programs."""
