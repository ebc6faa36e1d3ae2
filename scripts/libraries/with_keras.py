# install: keras
# variants: float32 | mixed_float16
import os
import sys

import harness

os.environ["KERAS_BACKEND"] = "torch"
import keras

keras.utils.set_random_seed(0)
keras.config.set_dtype_policy(sys.argv[1])
layers = keras.layers
model = keras.Sequential(
    [
        keras.Input((8,)),
        layers.Dense(16, "tanh"),
        layers.Lambda(harness.maybe_detach, output_shape=(16,)),
        layers.Dense(1, dtype="float32"),
    ]
)
model.compile("adam", "mse")
harness.follow(model.parameters, norms="backward")
x = harness.blobs().tensors[0].numpy()
model.fit(x, x.sum(1) / 30, batch_size=16, verbose=0)
if sys.argv[1] == "mixed_float16":
    scale = float(model.optimizer.initial_scale)
    harness.true_norms[:] = [norm / scale for norm in harness.true_norms]
