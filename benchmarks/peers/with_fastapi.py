"""An ordinary endpoint. Usage: PORT def|async."""

import sys

import msgspec
import uvicorn
from fastapi import FastAPI, Response
from predictor import answer_requests
from pydantic import BaseModel

app = FastAPI()


class Request(BaseModel):
    instances: list[dict[str, float | str | None]]


def predict(request: Request) -> Response:
    (reply,) = answer_requests([{"instances": request.instances}])
    return Response(msgspec.json.encode(reply), media_type="application/json")


async def predict_on_the_loop(request: Request) -> Response:
    return predict(request)


app.post("/predict")(predict if sys.argv[2] == "def" else predict_on_the_loop)
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
