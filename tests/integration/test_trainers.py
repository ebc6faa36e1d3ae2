import json
from pathlib import Path

import pytest

LIGHTNING = """
import lightning
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 1)
    def training_step(self, x, _):
        return self.head(self.body(x){bug}).square().mean()
    def validation_step(self, x, _):
        self.log("size", self.head(self.body(x)).mean())
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
torch.manual_seed(0)
model, data = Net(), torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=4)
lightning.Trainer(
    max_epochs=2, accelerator="cpu", accumulate_grad_batches=2, gradient_clip_val=0.01,
    logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
).fit(model, data, data)
print("weights", model.head.weight.tolist())
"""
HUGGING_FACE = """
from transformers import Trainer, TrainingArguments
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 1)
    def forward(self, x):
        return {{"loss": self.head(self.body(x){bug}).square().mean()}}
torch.manual_seed(0)
model, data = Net(), [{{"x": torch.randn(4)}} for _ in range(32)]
arguments = TrainingArguments(
    "out", num_train_epochs=2, per_device_train_batch_size=4, gradient_accumulation_steps=2,
    max_grad_norm=0.01, warmup_steps=2, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True,
)
Trainer(model, arguments, train_dataset=data).train()
print("weights", model.head.weight.tolist())
"""


@pytest.mark.parametrize("script", [LIGHTNING, HUGGING_FACE], ids=["lightning", "hugging-face"])
def test_a_real_trainer(gradcli, write, capfd, script):
    path = write("train.py", script.format(bug=""))
    healthy = gradcli("run --fail-on warning --out r.json train.py")
    steps = json.loads(Path("r.json").read_text())["steps"]
    assert healthy.status == 0, healthy.err
    assert len(steps) == 8 and steps[0]["grad_norm"] > 0.1
    exec(path.read_text(), {"__name__": "__main__"})
    assert capfd.readouterr().out.splitlines()[-1] == healthy.out.splitlines()[-1]

    write("train.py", script.format(bug=".detach()"))
    assert gradcli("run --out r.json train.py").status == 1
    (found,) = json.loads(Path("r.json").read_text())["findings"]
    assert (found["code"], found["subjects"]) == ("detached", ["body.weight", "body.bias"])
    assert ".detach()" in found["location"]["source"]
