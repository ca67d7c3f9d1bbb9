"""The folder that `rankwatch run` puts on PYTHONPATH. Any module here would shadow a user's."""
