"""The shop's two models as they were trained, each with a few example inputs."""

import zlib

import numpy as np


def reviews():
    def score_of(text):
        words = text.lower().split()
        total = sum(np.sin(zlib.crc32(word.encode()) % 64) for word in words)
        return total / np.sqrt(1 + len(words))

    def model(review):
        return {"score": np.array([[score_of(text)] for text in review[:, 0]], np.float32)}

    texts = [
        "The kettle boils fast and the lid shuts well.",
        "It leaked on the second day, so I sent it back.",
        "Fine for the price, though the cord is short.",
        "My third one from this shop, and the best so far.",
    ]
    return model, {"review": [[text] for text in texts]}


def shipping():
    def model(kilograms, kilometres):
        return {"price": 3 + 0.8 * kilograms + 0.01 * kilometres}

    kilograms = np.array([[0.4], [2.5], [11.0], [27.5]], np.float32)
    kilometres = np.array([[12.5], [340.0], [85.2], [1210.0]], np.float32)
    return model, {"kilograms": kilograms, "kilometres": kilometres}
