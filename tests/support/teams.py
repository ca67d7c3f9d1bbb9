"""A real server with teams, and requests to it with any token."""

from functools import cached_property

from rankwatch.protocol.batch import encode_batch
from rankwatch.protocol.endpoint import INGEST_PATH
from rankwatch.protocol.metadata import Ending
from tests.support.batches import event, lane, monotonic_us, open_event
from tests.support.server import ServerProcess, wait_until

ADMINISTRATOR, READER = "s3cret", "l00k"


class Cluster:
    def __init__(self, folder, *flags):
        tokens = ("--token", ADMINISTRATOR, "--read-token", READER)
        self.server = ServerProcess(folder, *tokens, "--hang-after", "0.5", *flags)
        self._tokens = {}

    def __enter__(self):
        self.server.start()
        return self

    def __exit__(self, *exception):
        self.server.__exit__()

    def create_token(self, team, role):
        answer = self.server.request("POST", "/api/v1/tokens", json={"team": team, "role": role})
        assert answer.status_code == 201, answer.text
        return answer.json()

    def token(self, team, role):
        """The same one each time. With no team, it is the administrator's."""
        if team and (team, role) not in self._tokens:
            self._tokens[team, role] = self.create_token(team, role)["token"]
        return self._tokens.get((team, role), ADMINISTRATOR)

    @cached_property
    def revoked(self):
        new = self.create_token("alpha", "admin")
        self.server.request("DELETE", f"/api/v1/tokens/{new['id']}").raise_for_status()
        return new["token"]

    def request(self, token, method, path, **arguments):
        headers = {"Authorization": f"Bearer {token}".strip()}
        return self.server.request(method, path, headers=headers, **arguments)

    def send(self, host, team, *blocks, **parts):
        body = encode_batch(host.batch(*blocks, **parts))
        answer = self.request(self.token(team, "report"), "POST", INGEST_PATH, content=body)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def hang(self, *jobs):
        """Report each (host, team) until all are hung, with rank 0 waiting for rank 1."""
        since_us = monotonic_us()
        state = {"lanes": [lane(0, 2, 1), lane(1, 1, 1)], "open": [open_event(0, 2, since_us)]}
        for host, team in jobs:
            self.send(host, team, [event(rank, 1) for rank in host.ranks], **state)

        def is_hung(host, team):
            self.send(host, team, **state)
            return self.server.health(host.job, team=team)["status"] == "hung"

        wait_until(lambda: [is_hung(*each) for each in jobs] == [True] * len(jobs))

    def finish(self, host, team):
        now_us = monotonic_us()
        endings = [Ending(rank, now_us, exited_us=now_us, code=0) for rank in host.ranks]
        self.send(host, team, metadata=host.introductions() + endings)
        wait_until(lambda: self.server.health(host.job, team=team)["status"] == "finished")
