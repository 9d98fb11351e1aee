"""The search for epochs, crosses, hyperparameters, half-lives and blends."""
