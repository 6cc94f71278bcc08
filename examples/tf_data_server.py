"""A tf.data service on the given port: a dispatcher, and a worker that computes the batches.

tf_data_training.py shows the command that runs both.
"""

import socket
import sys

import tensorflow as tf

service = tf.data.experimental.service
port = int(sys.argv[1])
dispatcher = service.DispatchServer(service.DispatcherConfig(port=port))
address = f"{socket.gethostname()}:%port%"  # TensorFlow fills in the port that it has picked.
worker = service.WorkerServer(service.WorkerConfig(f"localhost:{port}", worker_address=address))
dispatcher.join()
