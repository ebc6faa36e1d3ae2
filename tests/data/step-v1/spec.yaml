# Step 300 of a run.
model: step:step.json
