"""Fits a line with the library that is named, with validations, and writes down its last loss."""

import os
import sys
from pathlib import Path

import torch

inputs = torch.randn(40, 4)


def hugging_face():
    import transformers

    class Line(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x)[:, 0] - labels).pow(2).mean()}

    data = [{"x": row, "labels": row.sum()} for row in inputs]
    options = {"max_steps": 24, "logging_steps": 4, "eval_strategy": "steps", "eval_steps": 12}
    arguments = transformers.TrainingArguments("out", report_to=[], **options)
    trainer = transformers.Trainer(Line(4, 1), arguments, train_dataset=data, eval_dataset=data)
    trainer.train()
    trainer.evaluate()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1]


def lightning():
    import lightning

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, x):
            self.last_loss = (self.layer(x)[:, 0] - x.sum(1)).pow(2).mean()
            return self.last_loss

        def validation_step(self, _x):
            self.log("val_loss", 7.0, prog_bar=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model, data = Line(), torch.utils.data.DataLoader(inputs, 8)
    lightning.Trainer(max_epochs=2, logger=False).fit(model, data, data)
    return model.last_loss.item()


def keras():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    model, data = keras.Sequential([keras.layers.Dense(1)]), (inputs, inputs.sum(1))
    model.compile("sgd", "mse")
    history = model.fit(*data, batch_size=8, epochs=2, validation_data=data).history
    model.evaluate(*data, batch_size=4)
    return history["loss"][-1]


Path("loss").write_text(str(globals()[sys.argv[1]]()))
