"""Usage: BATCH_SIZE, then Mosec's own options."""

import sys

import mosec
import msgspec


class Predict(mosec.Worker):
    def __init__(self):
        from predictor import answer_requests

        self.answer_requests = answer_requests

    def deserialize(self, data):
        return msgspec.json.decode(data)

    def serialize(self, data):
        return msgspec.json.encode(data)

    def forward(self, data):
        batched = isinstance(data, list)
        return self.answer_requests(data) if batched else self.answer_requests([data])[0]


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Predict, max_batch_size=int(sys.argv[1]), max_wait_time=1)
    server.run()
