"""The documents of the REST API. Fields may be added, and are never renamed."""

from rankwatch.server.api.schemas.comparison import *  # noqa: F403
from rankwatch.server.api.schemas.history import *  # noqa: F403
from rankwatch.server.api.schemas.jobs import *  # noqa: F403
from rankwatch.server.api.schemas.performance import *  # noqa: F403
from rankwatch.server.api.schemas.ranks import *  # noqa: F403
from rankwatch.server.api.schemas.teams import *  # noqa: F403
from rankwatch.server.api.schemas.timeline import *  # noqa: F403
