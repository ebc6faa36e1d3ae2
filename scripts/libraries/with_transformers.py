# install: transformers accelerate
import harness
import transformers

model, tokenizer = harness.language_model(), harness.tokenizer()
harness.plant(model.model.layers[0].mlp)
harness.follow(model.parameters)
transformers.Trainer(
    model,
    transformers.TrainingArguments(**harness.TRAINER, gradient_accumulation_steps=2),
    transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    [tokenizer(each) for each in harness.sentences()],
).train()
