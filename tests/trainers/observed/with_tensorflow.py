"""A TensorFlow loop, and then Keras's fit."""

import sys

WAS_PRELOADED = "keras" in sys.modules

import keras
import observe
import tensorflow as tf

observe.UNSEEDED.append(float(tf.random.uniform([])))
keras.utils.set_random_seed(1)
inputs, weights, losses = tf.random.normal([32, 4]), tf.Variable(tf.random.normal([4, 1])), []
for batch in tf.data.Dataset.from_tensor_slices(inputs).shuffle(32).batch(8):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(batch @ weights))
    weights.assign_sub(0.1 * tape.gradient(loss, weights))
    losses.append(float(loss).hex())
model = keras.Sequential([keras.layers.Dropout(0.5), keras.layers.Dense(1)])
model.compile("adam", "mse")
losses += model.fit(inputs, inputs[:, 0], epochs=2, verbose=0).history["loss"]
threading = tf.config.threading
observe.finish(
    was_preloaded=WAS_PRELOADED,
    losses=losses,
    pools=[
        threading.get_intra_op_parallelism_threads(),
        threading.get_inter_op_parallelism_threads(),
    ],
    devices=str(tf.config.list_physical_devices()),
)
