"""The loss of a table of positives. `ffmcli.ranking.softmax` computes it and its gradient."""

from ffmcli.config.settings import RANKING
from ffmcli.losses.regression import SquaredLoss


class SoftmaxLoss(SquaredLoss):
    """Every label is 1, and a score is its own prediction."""

    task, metric = RANKING, "loss"
    is_ranking, has_identity_link = True, False
    lr_factor = l2_factor = 1.0

    def compute_metric(self, mean_loss: float) -> float:
        return mean_loss

    def fit_score_transform(self, mean: float, deviation: float) -> tuple[float, float]:
        return 0.0, 1.0

    def get_gradient_variance(self, mean: float) -> float:
        return 0.25
