"""demur's own predictor, for each peer to call. The model file is named by MODEL."""

import os

import demur

model = demur.load(os.environ["MODEL"], "cpu")


def answer_requests(requests: list[dict]) -> list[dict]:
    """One run of the model for a whole batch of requests."""
    answers = model.predict([row for request in requests for row in request["instances"]]).answers()
    replies, start = [], 0
    for request in requests:
        own = answers[start : (start := start + len(request["instances"]))]
        replies.append({"model": model.name, "version": model.version, "predictions": own})
    return replies
