"""The serving baseline: a FastAPI app that calls eager PyTorch once per request."""

import io
import os

from fastapi import FastAPI, Response
from PIL import Image
from pydantic import BaseModel

import meanflow_serve

app = FastAPI()
generator = meanflow_serve.load(os.environ.get("MODEL"), device="auto")


class BaselineRequest(BaseModel):
    class_id: int
    seed: int


@app.post("/generate")
def generate_image(request: BaselineRequest) -> Response:
    buffer, [image] = io.BytesIO(), generator.images([request.class_id], [request.seed])
    Image.fromarray(image.squeeze()).save(buffer, "png")
    return Response(buffer.getvalue(), media_type="image/png")
