"""The definition of each model type, by name."""

from ffmcli.compat.presets import PRESETS
from ffmcli.config import limits
from ffmcli.config.settings import MODELS, RANKING, TASKS
from ffmcli.models import ffm, fm, fwfm, lr, plm, poly2
from ffmcli.models.base.definition import ModelDefinition
from ffmcli.models.base.spec import ModelSpec

_DEFINITIONS = {
    module.__name__.rpartition(".")[2]: module.MODEL for module in (ffm, fm, fwfm, lr, poly2, plm)
}
_SIZE_LIMITS = {
    "factors": limits.MAX_FACTORS,
    "regions": limits.MAX_REGIONS,
    "pair_bits": limits.MAX_PAIR_BITS,
}


def get_model_definition(model_type: str) -> ModelDefinition:
    return _DEFINITIONS[model_type]


def check_spec(spec: ModelSpec) -> None:
    """Raise ValueError if `spec`, which comes from a file, describes no valid model."""
    is_known = spec.dialect in PRESETS and spec.model_type in (
        spec.preset.supported_models or MODELS
    )
    size_parameter = get_model_definition(spec.model_type).size if is_known else None
    if not (
        (is_known and spec.task in (*TASKS, RANKING) and isinstance(spec.normalize, bool))
        and all(
            type(value := getattr(spec, name)) is int
            and (
                1 <= value <= maximum
                if size_parameter and name == size_parameter.name
                else value == 0
            )
            for name, maximum in _SIZE_LIMITS.items()
        )
        and (abs(spec.label_mean) < 1e39 and 0 < spec.label_scale < 1e39)
    ):
        raise ValueError(f"invalid model design: {spec.to_json()}")
