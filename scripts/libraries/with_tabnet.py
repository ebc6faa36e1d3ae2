# install: pytorch-tabnet
import harness
from pytorch_tabnet.callbacks import Callback
from pytorch_tabnet.tab_model import TabNetClassifier


class Plant(Callback):
    def on_train_begin(self, logs=None):
        harness.plant(self.trainer.network.tabnet.encoder.initial_bn)


x, y = (each.numpy() for each in harness.blobs().tensors)
estimator = TabNetClassifier(verbose=0)
harness.follow(lambda: estimator.network.parameters())
estimator.fit(x, y, [(x, y)], max_epochs=2, batch_size=32, callbacks=[Plant()])
