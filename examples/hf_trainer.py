"""A Hugging Face Trainer script, which fits a tiny GPT-2 to counting. It downloads nothing.

psboot --run_name hf -N 2 --framework torch --checkpoint 'out/checkpoint-*' \
    --resume_arg='--resume_from_checkpoint={psboot.checkpoint}' -- \
    python examples/hf_trainer.py --output_dir out --max_steps 200 --save_steps 20
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments

TOKENS, LENGTH = 32, 16

(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
config = GPT2Config(vocab_size=TOKENS, n_positions=LENGTH, n_embd=32, n_layer=1, n_head=2)
rows = [torch.arange(start, start + LENGTH) % TOKENS for start in range(512)]
data = [{"input_ids": row, "labels": row} for row in rows]

trainer = Trainer(
    GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data[:TOKENS]
)
trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
trainer.save_metrics("eval", {**trainer.evaluate(), "steps": trainer.state.global_step})

# Gloo's threads can abort an exiting process. They end only once nothing holds their group.
del trainer
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
