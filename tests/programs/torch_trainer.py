"""One step of SGD through Hugging Face's Trainer, and a gather through accelerate."""

import sys

import torch
import torch.distributed as dist
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return {"loss": (self.weight * x).mean()}


dist.init_process_group("shmem")
arguments = TrainingArguments(
    sys.argv[1],
    use_cpu=True,
    max_steps=1,
    per_device_train_batch_size=1,
    optim="sgd",
    learning_rate=1.0,
    max_grad_norm=0,
    save_strategy="no",
)
model = Model()
trainer = Trainer(model, arguments, train_dataset=[{"x": 1.0}, {"x": 3.0}])
trainer.train()
assert trainer.accelerator.gather(model.weight.detach()).tolist() == [-2, -2]
print(f"{dist.get_backend()} trained the expected weight")
dist.destroy_process_group()
