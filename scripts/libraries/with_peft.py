# install: peft
import harness
import peft
import transformers

base, tokenizer = harness.language_model(), harness.tokenizer()
model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
harness.plant(base.model.layers[0].self_attn.q_proj)
harness.follow(model.parameters)
transformers.Trainer(
    model,
    transformers.TrainingArguments(**harness.TRAINER, gradient_checkpointing=True),
    transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    [tokenizer(each) for each in harness.sentences()],
).train()
