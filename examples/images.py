"""An image classifier whose decoding scales apart from it. Run `serve run examples.images:app`.

POST an image as the body. It needs the "models" extra.
"""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from ray import serve
from starlette.requests import Request
from starlette.responses import PlainTextResponse

import serve_ext

REPOSITORY = "microsoft/resnet-50"
SIDE = 224
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@serve.deployment
class Classifier:
    def __init__(self):
        from transformers import AutoModelForImageClassification

        self.model = AutoModelForImageClassification.from_pretrained(REPOSITORY)
        self.model.requires_grad_(False)

    @serve_ext.batch(max_batch_size=16)
    def classify(self, images: list[np.ndarray]) -> list[dict]:
        import torch

        pixels = (np.stack(images) / 255 - MEAN) / DEVIATION
        logits = self.model(torch.from_numpy(pixels).float().permute(0, 3, 1, 2)).logits
        chances, labels = (each.tolist() for each in logits.softmax(dim=1).max(dim=1))
        names = self.model.config.id2label
        return [{"label": names[at], "chance": p} for at, p in zip(labels, chances, strict=True)]


def decoded(body: bytes) -> np.ndarray:
    """One byte for each colour, which is a quarter of what floats would take on the way."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(body))).convert("RGB")
    return np.asarray(ImageOps.fit(image, (SIDE, SIDE)))


@serve.deployment(num_replicas=2)
class Decoder:
    def __init__(self, classifier):
        self.classify = serve_ext.gathered(classifier.classify)

    async def __call__(self, request: Request):
        try:
            image = decoded(await request.body())
        except (UnidentifiedImageError, OSError):
            return PlainTextResponse("Send a JPEG, a PNG or another image as the body.", 400)
        return await self.classify(image)


app = Decoder.bind(Classifier.bind())
