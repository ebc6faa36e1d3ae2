# install: trl
# variants: SFT | DPO | GRPO
import sys

import datasets
import harness
import trl

kind, model = sys.argv[1], harness.language_model()
harness.plant(model.model.layers[0].mlp)
harness.follow(model.parameters)
options, extra = dict(harness.TRAINER), {}
columns = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"], "GRPO": ["prompt"]}[kind]
if kind == "GRPO":
    options |= {"num_generations": 4, "max_completion_length": 6, "max_steps": 6}
    extra["reward_funcs"] = lambda completions, **_: [float(len(each)) for each in completions]
texts = {name: [f" {each}" for each in harness.sentences()] for name in columns}
getattr(trl, f"{kind}Trainer")(
    model=model,
    args=getattr(trl, f"{kind}Config")(**options),
    train_dataset=datasets.Dataset.from_dict(texts),
    processing_class=harness.tokenizer(),
    **extra,
).train()
