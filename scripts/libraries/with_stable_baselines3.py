# install: stable-baselines3
# variants: PPO | A2C
import sys

import harness
import stable_baselines3

options = {"batch_size": 32, "n_epochs": 2} if sys.argv[1] == "PPO" else {}
algorithm = getattr(stable_baselines3, sys.argv[1])
agent = algorithm("MlpPolicy", "CartPole-v1", n_steps=64, seed=0, **options)
harness.plant(agent.policy.mlp_extractor.policy_net[0])
harness.follow(agent.policy.parameters)
agent.learn(384)
