"""Trains the classifier, and writes its weights and the held-out digits. Needs scikit-learn."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

HERE = Path(__file__).resolve().parent


def features(images):
    """The same scaling as the preprocess model's."""
    pixels = images.reshape(-1, 64).astype(np.float32)
    return pixels / pixels.max(axis=1, keepdims=True, initial=1)


def main():
    data = load_digits()
    images, held_images, digits, held_digits = train_test_split(
        data.images.astype(np.uint8), data.target.astype(np.uint8), test_size=200, random_state=0
    )
    network = MLPClassifier(hidden_layer_sizes=[32], max_iter=1000, random_state=0)
    network.fit(features(images), digits)
    print(f"accuracy on held-out digits: {network.score(features(held_images), held_digits):.1%}")

    (w1, w2), (b1, b2) = network.coefs_, network.intercepts_
    np.savez(HERE / "models/classifier/1/weights.npz", w1=w1, b1=b1, w2=w2, b2=b2)
    np.savez_compressed(HERE / "held_out.npz", images=held_images, digits=held_digits)


if __name__ == "__main__":
    main()
