# install: poutyne
import harness
import poutyne

network, data = harness.classifier(), harness.blobs()
harness.follow(network.parameters)
model = poutyne.Model(network, "adam", "cross_entropy", batch_metrics=["accuracy"])
model.fit_dataset(data, data, epochs=2, batch_size=16, batches_per_step=2, verbose=False)
