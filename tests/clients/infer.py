"""Calls a server with the real Triton and KServe clients, and prints what they return."""

import asyncio
import json
import sys

import kserve
import numpy as np
import tritonclient.http as triton

url, columns, matrix = sys.argv[1], json.loads(sys.argv[2]), np.array(json.loads(sys.argv[3]))
arrays = {
    name: np.array(cells, object if isinstance(cells[0], str) else np.float64)
    for name, cells in columns.items()
}
CASES = {"braking": arrays, "plane": {"inputs": matrix.astype(np.float32)}}


def datatype(array):
    return {"object": "BYTES", "float32": "FP32", "float64": "FP64"}[array.dtype.name]


def with_triton(name, binary):
    client = triton.InferenceServerClient(url.removeprefix("http://"))
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(name)
    assert [tensor["name"] for tensor in client.get_model_metadata(name)["inputs"]] == [
        *CASES[name]
    ]
    inputs = [
        triton.InferInput(key, list(array.shape), datatype(array)).set_data_from_numpy(
            array, binary
        )
        for key, array in CASES[name].items()
    ]
    wanted = [triton.InferRequestedOutput(key, False) for key in ("prediction", "defer", "reason")]
    return client.infer(name, inputs, outputs=None if binary else wanted).as_numpy


async def with_kserve(name, binary):
    client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
    assert await client.is_server_live(url) and await client.is_server_ready(url)
    assert await client.is_model_ready(url, name)
    inputs = []
    for key, array in CASES[name].items():
        inputs.append(kserve.InferInput(key, list(array.shape), datatype(array)))
        inputs[-1].set_data_from_numpy(array, binary)
    reply = await client.infer(url, kserve.InferRequest(name, inputs), model_name=name)
    return lambda key: reply.get_output_by_name(key).as_numpy()


results = [
    {
        "model": name,
        "prediction": output("prediction").tolist(),
        "defer": output("defer").tolist(),
        "reason": [r.decode() if isinstance(r, bytes) else r for r in output("reason")],
    }
    for name in CASES
    for binary in (True, False)
    for output in (with_triton(name, binary), asyncio.run(with_kserve(name, binary)))
]
print(json.dumps(results))
