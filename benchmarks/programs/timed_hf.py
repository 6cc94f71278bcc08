"""A Hugging Face Trainer script. Each process leaves a file with the time of its first step."""

import os
import time
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class FirstStep(TrainerCallback):  # type: ignore[misc]
    """Notes the first step, and waits in each as for a GPU."""

    def on_step_end(self, args: Any, state: Any, *_: object, **__: object) -> None:
        if state.global_step == 1:
            os.close(os.open(f"{time.time()}-{args.process_index}-{os.getpid()}.step", os.O_CREAT))
        time.sleep(0.02)


config = GPT2Config(vocab_size=32, n_positions=16, n_embd=32, n_layer=1, n_head=2)
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (512, 16))]
arguments = TrainingArguments("out", max_steps=10**6, use_cpu=True, report_to=[])
Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, callbacks=[FirstStep()]).train()
