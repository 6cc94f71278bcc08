"""Hugging Face's Trainer on two ranks."""

import sys

WAS_PRELOADED = "transformers.trainer" in sys.modules

import observe
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(1)
config = GPT2Config(vocab_size=8, n_positions=4, n_embd=8, n_layer=1, n_head=2)
data = [{"input_ids": row, "labels": row} for row in torch.randint(8, (32, 4))]
options = {"max_steps": 3, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
arguments = TrainingArguments("out", use_cpu=True, report_to=[], **options)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data)
trainer.remove_callback(trainer.callback_handler.callbacks[-1])  # It prints the run's duration.
trainer.train()
losses, rank = [entry.get("loss") for entry in trainer.state.log_history], arguments.process_index
del trainer
torch.distributed.destroy_process_group()
observe.finish(was_preloaded=WAS_PRELOADED, losses=losses, rank=rank)
