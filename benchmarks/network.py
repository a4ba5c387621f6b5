"""A 784-128-10 network with Adam, in NumPy, so that no framework's threads share the cores."""

import numpy as np


class Network:
    def __init__(self, seed, rate=1e-3):
        rng = np.random.default_rng(seed)
        shapes = [((784, 128), 784), ((128,), 784), ((128, 10), 128), ((10,), 128)]
        self.weights = [
            (rng.uniform(-1, 1, shape) / np.sqrt(inputs)).astype(np.float32)
            for shape, inputs in shapes
        ]
        self.means = [np.zeros_like(weight) for weight in self.weights]
        self.squares = [np.zeros_like(weight) for weight in self.weights]
        self.rate, self.steps = rate, 0

    def forward(self, images):
        first, first_bias, second, second_bias = self.weights
        inputs = images.reshape(len(images), -1).astype(np.float32) / 255
        hidden = np.maximum(inputs @ first + first_bias, 0)
        return inputs, hidden, hidden @ second + second_bias

    def accuracy(self, images, labels):
        return float((self.forward(images)[2].argmax(1) == labels).mean())

    def step(self, images, labels):
        inputs, hidden, logits = self.forward(images)
        error = np.exp(logits - logits.max(1, keepdims=True))
        error /= error.sum(1, keepdims=True)
        error[np.arange(len(labels)), labels] -= 1
        error /= len(labels)
        back = error @ self.weights[2].T * (hidden > 0)
        gradients = inputs.T @ back, back.sum(0), hidden.T @ error, error.sum(0)
        self.steps += 1
        rate = self.rate * (1 - 0.999**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        for weight, mean, square, gradient in zip(
            self.weights, self.means, self.squares, gradients, strict=True
        ):
            mean -= gradient
            mean *= 0.9
            mean += gradient
            gradient *= gradient
            square -= gradient
            square *= 0.999
            square += gradient
            change = np.sqrt(square, out=gradient)
            change += 1e-8
            np.divide(mean, change, out=change)
            change *= rate
            weight -= change
            if self.steps % 64 == 0:
                # The moments of dead units decay into subnormal numbers, which are very slow.
                mean[np.abs(mean) < 1e-20] = 0
