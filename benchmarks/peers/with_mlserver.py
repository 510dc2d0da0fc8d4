"""Usage: PORT BATCH_SIZE. MLServer speaks only the Open Inference Protocol."""

import asyncio
import sys

import mlserver
import numpy as np
import uvloop
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse, ResponseOutput
from predictor import model

NUMBERS = ("prediction", "aleatoric", "epistemic", "lower", "upper", "novelty")
FIELDS = dict.fromkeys(NUMBERS, "FP64") | {"defer": "BOOL", "reason": "BYTES"}


class Predict(mlserver.MLModel):
    async def predict(self, payload):
        result = model.predict(NumpyCodec.decode_input(payload.inputs[0]))
        values = {name: getattr(result, name) for name in FIELDS}
        values["reason"] = np.where(result.defer, result.reason, "")
        outputs = [
            ResponseOutput(
                name=name, shape=[len(result), 1], datatype=kind, data=values[name].tolist()
            )
            for name, kind in FIELDS.items()
        ]
        return InferenceResponse(model_name=self.name, outputs=outputs)


async def main(port, batch_size):
    settings = mlserver.Settings(
        host="127.0.0.1",
        http_port=port,
        grpc_port=0,
        metrics_port=0,
        parallel_workers=0,
        debug=False,
    )
    served = mlserver.ModelSettings(
        name=model.name, implementation=Predict, max_batch_size=batch_size, max_batch_time=0.002
    )
    await mlserver.MLServer(settings).start([served])


if __name__ == "__main__":
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    asyncio.run(main(*map(int, sys.argv[1:])))
