# install: sentence-transformers datasets accelerate
# variants: MultipleNegativesRankingLoss | CachedMultipleNegativesRankingLoss
import sys

import datasets
import harness
import sentence_transformers as st
import transformers
from sentence_transformers import losses

config = transformers.BertConfig(
    vocab_size=33, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
)
transformers.BertModel(config).save_pretrained("bert")
harness.tokenizer().save_pretrained("bert")
model = st.SentenceTransformer("bert")
harness.plant(model[0].auto_model.encoder.layer[0].intermediate)
harness.follow(model.parameters)
st.SentenceTransformerTrainer(
    model,
    st.SentenceTransformerTrainingArguments(**harness.TRAINER),
    datasets.Dataset.from_dict({"anchor": harness.sentences(), "positive": harness.sentences()}),
    loss=getattr(losses, sys.argv[1])(model),
).train()
