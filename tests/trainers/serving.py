"""A TensorFlow task that only serves. It writes its address to a file named after its task."""

import json
import os
import pathlib

import tensorflow as tf

config = json.loads(os.environ["TF_CONFIG"])
role, index = config["task"]["type"], config["task"]["index"]
server = tf.distribute.Server(config["cluster"], job_name=role, task_index=index)
name = f"{role}-{index}.{os.environ['PSBOOT_ATTEMPT']}.up"
pathlib.Path(name).write_text(os.environ["PSBOOT_ADDRESS"])
server.join()
