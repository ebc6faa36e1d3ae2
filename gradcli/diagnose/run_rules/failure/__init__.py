"""Why a run has failed: the scale of its data, its initialization or its learning rate."""
