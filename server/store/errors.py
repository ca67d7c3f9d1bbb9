"""What the store raises. Each message is one line, fit for a user, and holds no password."""


class OpenError(Exception):
    """The database cannot be used as it was named."""


class UnavailableError(Exception):
    """The database is away, locked or full. Trying again later may work."""


class ConflictError(Exception):
    """A batch contradicts what its stream said before."""


class SupersededError(Exception):
    """Another server has taken over monitoring the job, or the job has been deleted."""


class JobDeletedError(Exception):
    """The job was deleted during an export, which must then not pass for complete."""


class ObjectStoreError(Exception):
    """Events cannot be read from their segments, or written there. The database is not at fault."""


class ObjectStoreAwayError(ObjectStoreError):
    """The object store cannot be reached, does not answer, or reports a fault of its own."""


class ObjectStoreSlowError(ObjectStoreError):
    """A read took longer than its caller could wait."""


class ObjectMissingError(ObjectStoreError):
    """A segment that the index names is not there."""
