"""Plug-ins that use every seam, for the tests of workers, resumes, Ray and both engines."""

import numpy as np

import fedcaffe
import layers


class Shrink(fedcaffe.Training):
    """Half the mean square of the poisoned rows' features, and a tenth of the first logit."""

    def loss(self, batch, arrays):
        features = (batch.outputs["features"].T * batch.poisoned).T
        first = np.zeros_like(batch.outputs["logits"])
        first[:, 0] = 0.1 / len(first)
        value = (features**2).mean() / 2 + (first * batch.outputs["logits"]).sum()
        return value, {"features": features / features.size, "logits": first}


class Learner(fedcaffe.Adversary):
    """Learns the top two rows of pixels, and adds noise images to its data."""

    def plan(self, context, state):
        images = context.own_data().images
        pattern = state.get("pattern", np.full(images.shape[1:], 0.5))
        for _ in range(3):
            keep, add = self.trigger({"pattern": pattern}).terms(images.shape[1:])
            gradient = context.network.input_gradient(
                context.weights, images * keep + add, context.target
            )
            pattern = np.clip(pattern - gradient.mean(axis=0), 0, 1)
        extra = context.random.random_sample((5, *images.shape[1:])), context.target
        return fedcaffe.Strike(training=[Shrink()], extra=extra), {"pattern": pattern}

    def trigger(self, state):
        if state:
            return layers.Stamp((np.arange(8) < 2)[:, None], state["pattern"])


class Watcher(fedcaffe.Defence):
    """Tunes the model on the root set before it goes out, and weighs updates by their features."""

    needs_root_set = True

    def broadcast(self, context, state):
        update = context.network.train(context.weights, *context.root_set(), epochs=1, rate=0.01)
        return context.weights + update, {**state, "sent": state.get("sent", 0) + 1}

    def local_hooks(self, participant, context, state):
        return [(Shrink(), {})] * (participant % 2)

    def aggregate(self, updates, context, state):
        images = context.root_set().images
        seen = [context.network.forward(context.weights + row, images) for row in updates]
        weights = (
            np.array([1 / np.linalg.norm(each["features"]) for each in seen])
            / context.updates.norms
        )
        weights /= weights.sum()
        return context.updates.combine(weights), weights, state

    def finalize(self, context, state):
        return context.weights * (1 - 0.01 * state["sent"])


SETTINGS = {
    "attack": {"method": f"{__name__}:Learner", "share": 0.5, "per_round": 2, "stop": 3},
    "defence": f"{__name__}:Watcher",
    "server_optimizer": "momentum",
    "rate_schedule": {"name": "exponential", "factor": 0.8},
    "layers.data": {"crop_padding": 1, "flip": True},
    "layers.poison.sources": [0, 3],
    "noise": 0.001,
}
