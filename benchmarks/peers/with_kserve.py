"""Usage: PORT."""

import sys

import kserve
import msgspec
import uvicorn
from predictor import answer_requests, model


class Predict(kserve.Model):
    async def predict(self, payload, headers=None):
        return msgspec.json.encode(answer_requests([payload])[0])


class LoopbackConfig(uvicorn.Config):
    """KServe has no option for the address that it binds."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options | {"host": "127.0.0.1"})


uvicorn.Config = LoopbackConfig
served = Predict(model.name)
served.ready = True
server = kserve.ModelServer(int(sys.argv[1]), enable_grpc=False, enable_latency_logging=False)
server.start([served])
