"""Callers that keep sending over their own connections, and count what comes back."""

import collections
import contextlib
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.helpers import connect


@contextlib.contextmanager
def crowd(server, path, body, callers=4):
    """Counts versions, other statuses, and "lost": sent on an open connection, and not answered."""
    stop, outcomes, lock = threading.Event(), collections.Counter(), threading.Lock()

    def keep_calling():
        with contextlib.closing(connect(server)) as connection:
            while not stop.is_set():
                try:
                    connection.request("POST", path, body)
                    reply = connection.getresponse()
                    answer = json.loads(reply.read())
                    outcome = answer["version"] if reply.status == 200 else reply.status
                except ConnectionRefusedError:
                    return
                except (OSError, http.client.HTTPException):
                    outcome = "lost"
                    connection.close()
                with lock:
                    outcomes[outcome] += 1

    with ThreadPoolExecutor(callers) as pool:
        calls = [pool.submit(keep_calling) for _ in range(callers)]
        try:
            yield outcomes
        finally:
            stop.set()
    for finished in calls:
        finished.result()
