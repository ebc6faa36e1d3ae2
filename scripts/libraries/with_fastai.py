# install: fastai
import harness
from fastai.basics import CrossEntropyLossFlat, DataLoaders, Learner
from fastai.callback import schedule  # noqa: F401  (it adds `fit_one_cycle`)

model = harness.classifier()
harness.follow(model.parameters, norms="backward")
loaders = DataLoaders.from_dsets(list(harness.blobs()), list(harness.blobs(32)), bs=16)
Learner(loaders, model, loss_func=CrossEntropyLossFlat()).fit_one_cycle(2, 0.01)
