"""The same computation gets the same verdict, however it is spelt and whichever command runs it."""

import json
import random
from pathlib import Path

import pytest

NAMES = "fc1 fc2 fc3 out aux e0 e1 backbone step backward_ head model loss".split()
VARIABLES = "h value x2 out loss hidden scale logged".split()
FUNCTIONS = "forward_ forward predict step backward sample".split()

# What the middle layer does: its statements, and the findings that it should give.
MIDDLES = {
    "healthy": (["{h} = {h} + {mid}({h})"], []),
    "gated": (["{h} = {h} + (1 - self.gate) * {mid}({h})"], [("zero-gradient", "info")]),
    "joins late": (["if self.calls > 1: {h} = {h} + {mid}({h})"], []),
    "comes and goes": (["{h} = {h} + (self.calls % 2) * {mid}({h})"], []),
    "detached": (["{h} = {h} + {mid}({h}).detach()"], [("detached", "error")]),
    "item": (["{v} = {mid}({h}).mean().item()", "{h} = {h} * (2 + {v})"], [("detached", "error")]),
    "argmax": (["{h} = {h} + {mid}({h}).argmax()"], [("non-differentiable", "error")]),
    "dropped": (["{v} = {mid}({h})"], [("dead-end", "error")]),
    "unused": (["pass"], [("unused", "error")]),
    "rounded": (["{h} = {h} + {mid}({h}).round()"], [("zero-gradient", "warning")]),
    "sqrt": (["{h} = {h} + ({mid}({h}) * 0).sqrt()"], [("non-finite", "error")]),
    "once": (
        ["{v} = {mid}({h})", "{h} = {h} + ({v}.detach() if self.calls else {v})"],
        [("detached", "error")],
    ),
}
MODEL_LOGS = [
    "self.seen.append({h}.abs().mean().item())",
    "self.seen.append({mid}.weight.norm().item())",
    "self.text = f'{{{mid}.bias.sum():.2f}}'",
]
LOOP_LOGS = [
    "print(result.item())",
    "print([p.norm() for p in net.parameters()])",
    "print(sum(p.grad.norm().item() for p in net.parameters() if p.grad is not None))",
]


def program(middle, rng=None):
    """A model and a loop, plainly or respelt at random. Returns the layers' names too."""
    flip = (lambda: rng.random() < 0.5) if rng else (lambda: False)
    layers = rng.sample(NAMES, 3) if rng else ["first", "mid", "last"]
    h, v = rng.sample(VARIABLES, 2) if rng else ("h", "v")
    body = list(MIDDLES[middle][0])
    if flip():
        body.insert(rng.randint(0, len(body)), rng.choice(MODEL_LOGS))
    body = [line.format(h=h, v=v, mid=f"self.{layers[1]}") for line in body]
    helper = []
    if flip():
        name = rng.choice(FUNCTIONS)
        helper = [f"def {name}(self, {h}):", *(f"    {line}" for line in (*body, f"return {h}"))]
        body = [f"{h} = {name}(self, {h})"]
    step = ["optimizer.zero_grad()", "result = net(x)", "result.backward()", "optimizer.step()"]
    if flip():
        step.insert(3, rng.choice(LOOP_LOGS))
    train = []
    if flip():
        train, step = ["def train():", *(f"    {line}" for line in step)], ["train()"]
    trial = ["net(x).backward()", "net.calls = 0"] * flip()
    lines = [
        "import torch",
        "from torch import nn",
        *helper,
        "class Net(nn.Module):",
        "    def __init__(self):",
        "        super().__init__()",
        "        self.calls, self.seen = 0, []",
        *["        self.gate = nn.Parameter(torch.ones(4))"] * (middle == "gated"),
        *(f"        self.{name} = nn.Linear(4, 4)" for name in layers),
        "    def forward(self, x):",
        f"        {h} = self.{layers[0]}(x)",
        *(f"        {line}" for line in body),
        "        self.calls += 1",
        f"        return self.{layers[2]}({h}).square().mean()",
        *train,
        "if __name__ == '__main__':",
        "    torch.manual_seed(0)",
        "    net, x = Net(), torch.randn(8, 4)",
        "    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)",
        *(f"    {line}" for line in trial),
        "    for _ in range(6):",
        *(f"        {line}" for line in step),
    ]
    return "\n".join(lines) + "\n", layers


def verdict(gradcli, command, source, layers):
    path = Path(f"net{abs(hash(source))}.py")  # a name of its own, since lines are cached
    path.write_text(source)
    gradcli(command.format(path))
    report = json.loads(Path("r.json").read_text())
    assert report["complete"], report["skipped"]
    roles = {
        f"{name}.{kind}": (index, kind)
        for index, name in enumerate(layers)
        for kind in ("weight", "bias")
    }
    return [
        (f["code"], f["severity"], f["step"], [roles[name] for name in f["subjects"]])
        for f in report["findings"]
    ]


@pytest.mark.parametrize("middle", MIDDLES)
def test_respelling_and_the_command_leave_the_verdict_as_it_was(gradcli, middle, request):
    run, check = "run --out r.json {}", "check {}:Net --input 8x4 --steps 5 --lr 0.01 --out r.json"
    plain = verdict(gradcli, run, *program(middle))
    assert [found[:2] for found in plain] == MIDDLES[middle][1]
    for seed in range(12 if request.config.getoption("--thorough") else 3):
        source, layers = program(middle, random.Random(f"{middle} {seed}"))
        assert verdict(gradcli, run, source, layers) == plain, source
        assert verdict(gradcli, check, source, layers) == plain, source
