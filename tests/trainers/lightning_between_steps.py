"""Runs a Lightning script, whose ranks all wait after their third step until a signal comes.

Lightning saves inside its signal handler, with a barrier. Ranks that get the signal on either side
of an all-reduce then deadlock, under plain srun too.
"""

import functools
import runpy
import sys
import time

import lightning


class Wait(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            trainer.strategy.barrier()
            print("between steps")
            while not trainer.received_sigterm:
                time.sleep(0.05)


lightning.Trainer = functools.partial(lightning.Trainer, callbacks=[Wait()])
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
